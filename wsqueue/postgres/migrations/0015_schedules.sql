-- How far each schedule has got. What it publishes is in the program that declares it, and nowhere else.

CREATE TABLE wsqueue.schedule (
    name text COLLATE "C" PRIMARY KEY,
    recurrence text NOT NULL,          -- this and the queue are only shown to operators
    queue text COLLATE "C" NOT NULL,
    declared_at timestamptz NOT NULL,  -- it has no tick before this
    last_tick timestamptz,             -- the latest that was published
    next_tick timestamptz NOT NULL     -- the first that was neither published nor skipped
);

-- A role that can read messages gets the same privileges here.
DO $$
DECLARE
    granted record;
BEGIN
    FOR granted IN
        SELECT string_agg(privilege_type, ', ') AS privileges,
               CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl) WHERE oid = 'wsqueue.message'::regclass AND grantee <> relowner
        GROUP BY grantee HAVING bool_or(privilege_type = 'SELECT')
    LOOP
        EXECUTE format('GRANT %s ON wsqueue.schedule TO %s', granted.privileges, granted.role);
    END LOOP;
END
$$;
