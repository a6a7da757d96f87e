-- The channel is the schema's name. Listeners tell notifications apart by their payload, the topic.
CREATE OR REPLACE FUNCTION wsqueue.notify(topic text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify((parse_ident('wsqueue.notify'))[1], topic);
END
$$;
