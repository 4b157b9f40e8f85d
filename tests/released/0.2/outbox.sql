BEGIN TRANSACTION;
CREATE TABLE broker_sched_outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    job TEXT NOT NULL,
    headers TEXT,
    created_at REAL NOT NULL DEFAULT ((julianday('now') - 2440587.5) * 86400),
    error TEXT
);
INSERT INTO "broker_sched_outbox" VALUES(1,'a4b16bd6d3848acdf5982add5917f806','{"task":"add","args":[6,6],"id":"in-outbox"}',NULL,1.79872282707399582858e+09,NULL);
CREATE INDEX broker_sched_outbox_waiting ON broker_sched_outbox (seq) WHERE error IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('broker_sched_outbox',1);
COMMIT;
