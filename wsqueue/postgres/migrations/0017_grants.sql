-- Roles that were given privileges on the tables of 0.1.0 get what they need for those that migrations 10 to 16 add.
--
-- A rule applies to each role that has any privilege on the table `model`, or with `readers_only` to each that may read it.
-- The role gets `privileges` on `tables`, or where that is null, what it has on `model`.
DO $$
DECLARE
    command text;
BEGIN
    FOR command IN
        SELECT format(
            'GRANT %s ON %s TO %s', coalesce(privileges, string_agg(privilege_type, ', ')),
            (SELECT string_agg('wsqueue.' || name, ', ') FROM unnest(tables) name),
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        )
        FROM (VALUES
            -- Publishers write blocks and look up streams, but cannot declare any. With dedupe ids, they read an ingest's log.
            ('message', false, NULL, ARRAY['block']),
            ('message', false, 'SELECT', ARRAY['stream', 'subscription']),
            ('dedupe', false, 'SELECT', ARRAY['ingest_id_log']),
            ('dedupe', false, 'SELECT (name, id_scope, dedupe_clock)', ARRAY['ingest']),
            -- Workers and readers.
            ('message', true, NULL, ARRAY[
                'receipt', 'stream', 'subscription', 'released_block', 'tenant_rest', 'tenant_shortlist', 'named_delay',
                'history', 'schedule', 'ingest_tail', 'ingest_dedupe', 'ingest_redrive'
            ]),
            ('ingest', false, NULL, ARRAY['ingest_id_log', 'ingest_feed', 'ingest_standby']),
            ('limiter_grant', false, NULL, ARRAY['limiter_pool', 'limiter_retention', 'limiter_override', 'limiter_observation'])
        ) rule (model, readers_only, privileges, tables), pg_class, aclexplode(relacl)
        WHERE pg_class.oid = ('wsqueue.' || model)::regclass AND grantee <> relowner
        GROUP BY model, readers_only, privileges, tables, grantee
        HAVING bool_or(privilege_type = 'SELECT') OR NOT readers_only
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
