BEGIN TRANSACTION;
CREATE TABLE searches (
        id INTEGER PRIMARY KEY,
        problem TEXT NOT NULL, device TEXT NOT NULL, compute_units INTEGER NOT NULL,
        chosen TEXT NOT NULL, compiler TEXT NOT NULL, timing TEXT NOT NULL, kernels TEXT NOT NULL,
        search TEXT NOT NULL, created_utc TEXT NOT NULL
    , outcome TEXT NOT NULL DEFAULT 'finished', scope TEXT NOT NULL DEFAULT '', primed INTEGER NOT NULL DEFAULT 0, busy INTEGER NOT NULL DEFAULT 0, uid TEXT, published INTEGER NOT NULL DEFAULT 0);
INSERT INTO "searches" VALUES(1,'gemm 64x64x64 bf16 NT batch=1 alpha=1 beta=0','scripted',132,'','compiler 1','script','triton_tiled@d0a7cc5697b7 triton_naive@723dbbee2f72','','2026-12-25T17:28:19Z','crashed','',0,0,'06336890fc4acc7bd803a3c6f8e4f0fa',0);
INSERT INTO "searches" VALUES(2,'gemm 512x512x2048 bf16 NT batch=1 alpha=1 beta=0','scripted',132,'','compiler 1','script','triton_tiled@d0a7cc5697b7 triton_naive@723dbbee2f72','guided','2026-12-25T17:28:19Z','finished','',0,0,'c983a9d9ea7944c62157d80cf6d412b6',0);
CREATE TABLE sharing (name TEXT PRIMARY KEY, value);
CREATE TABLE trials (
        search_id INTEGER NOT NULL REFERENCES searches, place INTEGER NOT NULL,
        kernel TEXT NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL,
        time_us REAL, samples INTEGER NOT NULL, reason TEXT, workspace_bytes INTEGER, details TEXT,
        PRIMARY KEY (search_id, place)
    ) WITHOUT ROWID;
INSERT INTO "trials" VALUES(1,0,'triton_tiled','{"block_m": 64, "block_n": 32, "block_k": 256, "num_warps": 4, "num_stages": 4, "split_k": 1, "group_m": 8}','timed_out',NULL,0,'took over 30 s to run',NULL,'{"waited": ["run", 30]}');
INSERT INTO "trials" VALUES(2,0,'triton_tiled','{"block_m": 64, "block_n": 32, "block_k": 256, "num_warps": 4, "num_stages": 3, "split_k": 1, "group_m": 8}','timed',5.0,11,NULL,0,'{"strategy":"contenders","converged":true,"samples_us":[5.0,5.0,5.0,5.0,5.0,5.0,5.0,5.0,5.0,5.0,5.0]}');
INSERT INTO "trials" VALUES(2,1,'triton_tiled','{"block_m": 64, "block_n": 32, "block_k": 256, "num_warps": 4, "num_stages": 4, "split_k": 1, "group_m": 8}','timed',10.0,2,NULL,0,'{"strategy":"contenders","converged":true,"samples_us":[10.0,10.0]}');
INSERT INTO "trials" VALUES(2,2,'triton_tiled','{"block_m": 64, "block_n": 32, "block_k": 128, "num_warps": 4, "num_stages": 5, "split_k": 1, "group_m": 8}','timed',10.0,2,NULL,0,'{"strategy":"contenders","converged":true,"samples_us":[10.0,10.0]}');
CREATE INDEX searches_by_problem ON searches (problem, device, compute_units);
CREATE UNIQUE INDEX searches_by_uid ON searches (uid);
CREATE INDEX unpublished ON searches (id) WHERE published = 0;
COMMIT;
PRAGMA user_version = 2;
