-- The schema's functions, views and composite types, whoever made them. A label stays the same across a dump and
-- across versions of PostgreSQL.
SELECT 'function' AS kind, oid, proname::text AS name, oid::regprocedure::text AS sql_name,
       proacl AS acl, proowner AS owner,
       format('function %s(%s)', proname, (
           SELECT string_agg(t.typname, ',' ORDER BY a.n)
           FROM unnest(proargtypes::oid[]) WITH ORDINALITY a (type, n) JOIN pg_type t ON t.oid = a.type
       )) AS label
FROM pg_proc WHERE pronamespace = home
UNION ALL
SELECT kind, oid, relname::text, format('%s.%I', home::regnamespace, relname), relacl, relowner, kind || ' ' || relname
FROM pg_class JOIN (VALUES ('v', 'view'), ('c', 'type')) kinds (letter, kind) ON relkind::text = letter
WHERE relnamespace = home
