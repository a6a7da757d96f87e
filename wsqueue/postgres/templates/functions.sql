-- Makes the schema's functions, views and composite types those of the sql/ folders.
--
-- An object is replaced in place where PostgreSQL allows that, which keeps its grants and does not disturb calls under
-- way. Otherwise the old one is renamed aside, hands its grants and dependents to the new one of its name, and is
-- dropped. Only objects listed in wsqueue.migration are ever changed, and nothing is dropped with CASCADE.
DECLARE
    home oid := (SELECT oid FROM pg_namespace WHERE nspname = '{schema}');
    recorded jsonb := (SELECT objects FROM wsqueue.migration WHERE number = 0);
    names jsonb;                -- the name of each object that wsqueue installed before, by oid
    installed jsonb := '{{}}';  -- the hash of each current definition, by the oid of its object
    dependents jsonb;           -- for each of those oids, the statements that define what depends on it
    definition record;
    old record;
    new record;
    privilege record;
    existing oid[];
    row_versions tid[];
    target oid;
    command text;
    name_taken text := 'the schema has a %s named %s that wsqueue did not install; rename it, as wsqueue needs the name';
BEGIN
    SELECT coalesce(jsonb_object_agg(o.oid, o.name), '{{}}') INTO names FROM ({objects}) o WHERE recorded ? o.label;
    SELECT jsonb_object_agg(refobjid, commands) INTO dependents FROM (
        SELECT refobjid, jsonb_agg(DISTINCT CASE classid
            WHEN 'pg_proc'::regclass THEN pg_get_functiondef(objid)
            ELSE regexp_replace(pg_get_ruledef(objid), '^CREATE', 'CREATE OR REPLACE')  -- a view is a rule too
        END) AS commands
        FROM pg_depend
        WHERE refclassid = 'pg_proc'::regclass AND refobjid IN (SELECT jsonb_object_keys(names)::oid)
          AND classid IN ('pg_proc'::regclass, 'pg_rewrite'::regclass)
          AND NOT EXISTS (SELECT FROM pg_rewrite r WHERE r.oid = objid AND names ? r.ev_class::text)
        GROUP BY refobjid
    ) found;

    FOR definition IN SELECT * FROM (VALUES {definitions}) d (kind, name, hash, sql) LOOP
        IF definition.kind = 'function' THEN
            SELECT array_agg(oid), array_agg(ctid) INTO existing, row_versions
            FROM pg_proc WHERE proname = definition.name::name AND pronamespace = home;
        ELSE
            existing := ARRAY(SELECT oid FROM pg_class WHERE relname = definition.name::name AND relnamespace = home);
        END IF;
        BEGIN
            -- A type cannot be replaced in place, so it is left alone unless its definition has changed.
            IF (definition.kind = 'type' AND existing <> '{{}}' AND recorded ->> ('type ' || definition.name) = definition.hash)
                IS NOT TRUE
            THEN
                EXECUTE definition.sql;
            END IF;
        EXCEPTION WHEN invalid_function_definition OR invalid_table_definition OR duplicate_object OR wrong_object_type THEN
            FOR old IN
                SELECT * FROM ({objects}) o
                WHERE o.oid = ANY (existing) AND names ? o.oid::text AND NOT installed ? o.oid::text
            LOOP
                EXECUTE format('ALTER %s %s RENAME TO superseded_%s', old.kind, old.sql_name, old.oid);
            END LOOP;
            IF NOT FOUND AND existing <> '{{}}' THEN
                RAISE duplicate_object USING MESSAGE = format(name_taken, definition.kind, definition.name);
            END IF;
            EXECUTE definition.sql;
        END;
        IF definition.kind = 'function' THEN  -- of the overloads, the one whose row has just been written
            SELECT oid INTO STRICT target FROM pg_proc
            WHERE proname = definition.name::name AND pronamespace = home AND ctid <> ALL (coalesce(row_versions, '{{}}'));
        ELSE
            target := format('wsqueue.%I', definition.name)::regclass;
        END IF;
        IF installed ? target::text THEN
            RAISE 'the % % is defined twice', definition.kind, definition.name;
        ELSIF target = ANY (existing) AND NOT names ? target::text THEN
            RAISE duplicate_object USING MESSAGE = format(name_taken, definition.kind, definition.name);
        END IF;
        installed := installed || jsonb_build_object(target, definition.hash);
    END LOOP;

    -- What is left was removed, renamed or given another signature.
    FOR old IN
        SELECT * FROM ({objects}) o WHERE names ? o.oid::text AND NOT installed ? o.oid::text
        ORDER BY array_position(ARRAY['view', 'function', 'type'], o.kind), o.oid DESC
    LOOP
        FOR new IN
            SELECT * FROM ({objects}) o
            WHERE old.acl IS NOT NULL AND o.kind = old.kind AND o.name = names ->> old.oid::text
              AND installed ? o.oid::text AND NOT names ? o.oid::text
        LOOP
            command := CASE old.kind WHEN 'view' THEN 'TABLE ' ELSE 'FUNCTION ' END || new.sql_name;
            EXECUTE format('REVOKE ALL ON %s FROM PUBLIC', command);
            FOR privilege IN SELECT * FROM aclexplode(old.acl) LOOP
                EXECUTE format(
                    'GRANT %s ON %s TO %s %s', privilege.privilege_type, command,
                    CASE privilege.grantee WHEN 0 THEN 'PUBLIC' ELSE privilege.grantee::regrole::text END,
                    CASE WHEN privilege.is_grantable THEN 'WITH GRANT OPTION' END
                );
            END LOOP;
        END LOOP;
        BEGIN
            IF dependents ? old.oid::text THEN  -- once the old function has lost its name, they bind to the new one
                EXECUTE format('ALTER FUNCTION %s RENAME TO retired_%s', old.oid::regprocedure, old.oid);
                old.sql_name := old.oid::regprocedure;
                FOR command IN SELECT jsonb_array_elements_text(dependents -> old.oid::text) LOOP
                    EXECUTE command;
                END LOOP;
            END IF;
            EXECUTE format('DROP %s %s', old.kind, old.sql_name);
        EXCEPTION WHEN dependent_objects_still_exist OR syntax_error_or_access_rule_violation THEN
            RAISE 'cannot replace or remove the % %; first drop what depends on it: %', old.kind, names ->> old.oid::text, (
                SELECT coalesce(string_agg(DISTINCT pg_describe_object(classid, objid, objsubid), ', '), SQLERRM)
                FROM pg_depend
                WHERE deptype = 'n' AND refobjid IN (old.oid, (SELECT reltype FROM pg_class WHERE oid = old.oid))
            ) USING ERRCODE = 'dependent_objects_still_exist';
        END;
    END LOOP;

    UPDATE wsqueue.migration
    SET applied_at = now(), package_version = '{version}', oldest_served = '{oldest_served}', digest = '{digest}', objects = (
        SELECT jsonb_object_agg(o.label, installed -> o.oid::text) FROM ({objects}) o WHERE installed ? o.oid::text
    )
    WHERE number = 0;
END;
