CREATE TABLE wsqueue.functions (digest text NOT NULL);
