-- The channel is the schema's name, which is installed here with quotes and a dot. Listeners tell notifications apart by
-- their payload, the topic. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.notify(topic text) RETURNS void
LANGUAGE sql AS $$
    SELECT pg_notify(btrim('wsqueue.', '".'), topic)
$$;
