-- Dead letters by their errors.
--
-- An error's *origin* is the type of its exception and the place where that was raised. The dead letters of a queue that
-- have one origin are a *group*. Whatever makes a dead letter, or changes its error, sets the columns `error_group` and
-- `error_line`, so that a million can be counted from an index without reading their tracebacks.

-- As in "KeyError at shop.py:12 in charge". The folder is left out, because it differs between machines and releases.
CREATE OR REPLACE FUNCTION wsqueue.error_origin(error text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    kind text := split_part(split_part(error COLLATE "C", chr(10), 1), ':', 1);
    frame text := split_part(split_part(error COLLATE "C", '  File "', -1), chr(10), 1);
BEGIN
    IF strpos(error COLLATE "C", '  File "') = 0 THEN
        RETURN kind;
    END IF;
    frame := split_part(translate(frame, chr(92), '/'), '/', -1);
    RETURN kind || ' at ' || replace(replace(frame, '", line ', ':'), ', in ', ' in ');
END
$$;

-- It has 48 bits, which operators see and type as twelve hexadecimal digits.
CREATE OR REPLACE FUNCTION wsqueue.error_group(error text) RETURNS bigint
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT 281474976710655 & hashtextextended(wsqueue.error_origin(error) COLLATE "C", 0)
$$;

CREATE OR REPLACE FUNCTION wsqueue.error_line(error text) RETURNS bigint
LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT hashtextextended(split_part(error COLLATE "C", chr(10), 1), 0)
$$;

-- For a dead letter whose error has just been set.
CREATE OR REPLACE FUNCTION wsqueue.regroup(of_queue text, letter bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE wsqueue.message SET error_group = wsqueue.error_group(error), error_line = wsqueue.error_line(error)
    WHERE id = letter AND queue = of_queue;
END
$$;

-- The queue's dead letters that meet each condition that is not null. It is inlined into its callers.
CREATE OR REPLACE FUNCTION wsqueue.dead_letters(
    of_queue text, containing text, ids bigint[], died_by timestamptz, of_group bigint, of_line bigint
) RETURNS TABLE (id bigint, died timestamptz) LANGUAGE sql STABLE AS $$
    SELECT m.id, m.due FROM (
        (SELECT * FROM wsqueue.message WHERE id = ANY (ids) OFFSET 0)
        UNION ALL
        SELECT * FROM wsqueue.message WHERE ids IS NULL AND of_group IS NULL AND due IS NOT NULL
        UNION ALL
        SELECT * FROM wsqueue.message WHERE ids IS NULL AND error_group = of_group
    ) m
    WHERE m.queue = of_queue AND m.state = 'dead' AND (died_by IS NULL OR m.due <= died_by)
      AND (of_group IS NULL OR m.error_group = of_group) AND (of_line IS NULL OR m.error_line = of_line)
      AND (containing IS NULL OR strpos(split_part(m.error, chr(10), 1) COLLATE "C", containing) > 0)
$$;

-- Locks the queue, so that nobody can redrive the dead letters whose ids it returns before the caller has acted.
CREATE OR REPLACE FUNCTION wsqueue.select_dead(
    of_queue text, containing text, ids bigint[], died_by timestamptz, of_group bigint, of_line bigint
) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wsqueue.lock_queue(of_queue);
    RETURN ARRAY(SELECT id FROM wsqueue.dead_letters(of_queue, containing, ids, died_by, of_group, of_line));
END
$$;
