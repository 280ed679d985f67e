BEGIN TRANSACTION;
CREATE TABLE accepted (
	key_id INTEGER NOT NULL,
	device_id INTEGER NOT NULL,
	selection_id INTEGER NOT NULL,
	PRIMARY KEY (key_id, device_id),
	FOREIGN KEY(key_id) REFERENCES keys (id),
	FOREIGN KEY(device_id) REFERENCES devices (id),
	FOREIGN KEY(selection_id) REFERENCES selections (id)
);
INSERT INTO "accepted" VALUES(1,1,1);
CREATE TABLE devices (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	arch TEXT NOT NULL,
	sm_count INTEGER NOT NULL,
	PRIMARY KEY (id),
	CONSTRAINT one_device UNIQUE (name, arch, sm_count)
);
INSERT INTO "devices" VALUES(1,'NVIDIA H100 80GB HBM3','sm_90',132);
CREATE TABLE environments (
	id INTEGER NOT NULL,
	device_id INTEGER NOT NULL,
	driver TEXT NOT NULL,
	compiler TEXT NOT NULL,
	torch TEXT NOT NULL,
	PRIMARY KEY (id),
	CONSTRAINT one_environment UNIQUE (device_id, driver, compiler, torch),
	FOREIGN KEY(device_id) REFERENCES devices (id)
);
INSERT INTO "environments" VALUES(1,1,'580','NVRTC 13.0','2.11.0');
CREATE TABLE gemmtune_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT gemmtune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "gemmtune_version" VALUES('0001');
CREATE TABLE keys (
	id INTEGER NOT NULL,
	n INTEGER NOT NULL,
	k INTEGER NOT NULL,
	op TEXT NOT NULL,
	fields TEXT NOT NULL,
	PRIMARY KEY (id),
	CONSTRAINT one_key UNIQUE (n, k, op, fields)
);
INSERT INTO "keys" VALUES(1,8192,8192,'int4','{"dtype": "fp16", "group_size": 128, "k": 8192, "n": 8192, "zero_points": false}');
CREATE TABLE measurements (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	environment_id INTEGER NOT NULL,
	key_id INTEGER NOT NULL,
	m INTEGER NOT NULL,
	kbatch INTEGER NOT NULL,
	instance TEXT NOT NULL,
	source TEXT NOT NULL,
	stage TEXT NOT NULL,
	samples_us JSON NOT NULL,
	time_us DOUBLE,
	anchor_us DOUBLE,
	error DOUBLE,
	failure TEXT,
	PRIMARY KEY (id),
	FOREIGN KEY(run_id) REFERENCES runs (id),
	FOREIGN KEY(environment_id) REFERENCES environments (id),
	FOREIGN KEY(key_id) REFERENCES keys (id)
);
INSERT INTO "measurements" VALUES(1,1,1,1,16,2,'hopper-16x64x128-w1x4-s16','abc','screen','[14.5, 14.6]',14.5,NULL,NULL,NULL);
CREATE TABLE runs (
	id INTEGER NOT NULL,
	uuid TEXT NOT NULL,
	started_at DATETIME NOT NULL,
	PRIMARY KEY (id),
	CONSTRAINT one_run UNIQUE (uuid)
);
INSERT INTO "runs" VALUES(1,'96fb1287-a2af-45db-a4e3-38b0a0f8eeaa','2026-12-25 18:21:14.177747');
CREATE TABLE selection_rows (
	selection_id INTEGER NOT NULL,
	m_min INTEGER NOT NULL,
	m_max INTEGER,
	kbatch INTEGER NOT NULL,
	instance TEXT NOT NULL,
	source TEXT NOT NULL,
	measured_m INTEGER,
	time_us DOUBLE,
	low_us DOUBLE,
	high_us DOUBLE,
	fallback_us DOUBLE,
	anchor_us DOUBLE,
	PRIMARY KEY (selection_id, m_min),
	FOREIGN KEY(selection_id) REFERENCES selections (id)
);
INSERT INTO "selection_rows" VALUES(1,1,16,2,'hopper-16x64x128-w1x4-s16','abc',16,14.5,14.4,14.6,15.0,13.0);
INSERT INTO "selection_rows" VALUES(1,17,NULL,1,'hopper-128x128x128-w2x1-s5','abc',NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE selections (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	environment_id INTEGER NOT NULL,
	key_id INTEGER NOT NULL,
	accepted_by TEXT,
	accepted_at DATETIME,
	rejected_at DATETIME,
	PRIMARY KEY (id),
	FOREIGN KEY(run_id) REFERENCES runs (id),
	FOREIGN KEY(environment_id) REFERENCES environments (id),
	FOREIGN KEY(key_id) REFERENCES keys (id)
);
INSERT INTO "selections" VALUES(1,1,1,1,'96fb1287-a2af-45db-a4e3-38b0a0f8eeaa','2026-12-25 18:21:14.201822',NULL);
CREATE INDEX measurements_of_key ON measurements (key_id, environment_id);
CREATE INDEX selections_of_key ON selections (key_id, environment_id);
COMMIT;
