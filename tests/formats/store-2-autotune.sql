BEGIN TRANSACTION;
CREATE TABLE searches (
        id INTEGER PRIMARY KEY,
        problem TEXT NOT NULL, device TEXT NOT NULL, compute_units INTEGER NOT NULL,
        chosen TEXT NOT NULL, compiler TEXT NOT NULL, timing TEXT NOT NULL, kernels TEXT NOT NULL,
        search TEXT NOT NULL, created_utc TEXT NOT NULL
    , outcome TEXT NOT NULL DEFAULT 'finished', scope TEXT NOT NULL DEFAULT '', primed INTEGER NOT NULL DEFAULT 0, busy INTEGER NOT NULL DEFAULT 0, uid TEXT, published INTEGER NOT NULL DEFAULT 0);
INSERT INTO "searches" VALUES(1,'triton benchmarks.autotune_kernels.matmul {"a.dtype": "float16", "b.dtype": "float16", "c.dtype": "float16", "k": 32, "m": 16, "n": 48}','Triton interpreter',1,'9ad7afb3a3bd','triton 3.6.0','do_bench=Clock','benchmarks.autotune_kernels.matmul@fea7a1c127af','full','2026-12-25T21:00:12.142914Z','finished','',0,0,'8309515207f8a30d59a3a27f2c178a8a',0);
CREATE TABLE sharing (name TEXT PRIMARY KEY, value);
CREATE TABLE trials (
        search_id INTEGER NOT NULL REFERENCES searches, place INTEGER NOT NULL,
        kernel TEXT NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL,
        time_us REAL, samples INTEGER NOT NULL, reason TEXT, workspace_bytes INTEGER, details TEXT,
        PRIMARY KEY (search_id, place)
    ) WITHOUT ROWID;
INSERT INTO "trials" VALUES(1,0,'benchmarks.autotune_kernels.matmul','{"block_k": 32, "block_m": 16, "block_n": 32, "group_m": 8, "num_ctas": 1, "num_stages": 4, "num_warps": 4}','timed',250.0,1,NULL,NULL,'{"gemm": [16, 48, 32, "fp16", "NT", 1]}');
INSERT INTO "trials" VALUES(1,1,'benchmarks.autotune_kernels.matmul','{"block_k": 32, "block_m": 16, "block_n": 32, "group_m": 8, "num_ctas": 1, "num_stages": 3, "num_warps": 4}','timed',3.33333333333333314395e+02,1,NULL,NULL,NULL);
CREATE INDEX searches_by_problem ON searches (problem, device, compute_units);
CREATE UNIQUE INDEX searches_by_uid ON searches (uid);
CREATE INDEX unpublished ON searches (id) WHERE published = 0;
COMMIT;
PRAGMA user_version = 2;
