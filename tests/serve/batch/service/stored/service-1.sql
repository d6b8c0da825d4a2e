BEGIN TRANSACTION;
CREATE TABLE mercury_chunks (
	file VARCHAR(64) NOT NULL,
	number INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (file, number)
);
INSERT INTO "mercury_chunks" VALUES('file-e6c965b744c043ea937b7a67b2bccc21',0,X'7B22637573746F6D5F6964223A20227230222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A202274696E79222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A20225175657374696F6E2030227D5D7D7D0A7B22637573746F6D5F6964223A20227231222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A202274696E79222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A20225175657374696F6E2031227D5D7D7D0A');
CREATE TABLE mercury_files (
	id VARCHAR(64) NOT NULL,
	owner VARCHAR(64) NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE,
	filename TEXT NOT NULL,
	purpose VARCHAR(32) NOT NULL,
	bytes BIGINT,
	PRIMARY KEY (id)
);
INSERT INTO "mercury_files" VALUES('file-e6c965b744c043ea937b7a67b2bccc21','',1798228089.9721,NULL,'in.jsonl','batch',306);
CREATE TABLE mercury_jobs (
	id VARCHAR(64) NOT NULL,
	owner VARCHAR(64) NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE NOT NULL,
	status VARCHAR(16) NOT NULL,
	models JSON NOT NULL,
	output_seconds INTEGER,
	fields JSON NOT NULL,
	is_staged BOOLEAN NOT NULL,
	total BIGINT NOT NULL,
	completed BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	reasoning_tokens BIGINT NOT NULL,
	holder VARCHAR(64),
	held_until DOUBLE NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "mercury_jobs" VALUES('batch_ba1b5f5fb5984c6ea56410bda728557e','',1.79822809002652263645e+09,4.95182809002652263644e+09,'in_progress','["tiny"]',NULL,'{"endpoint": "/v1/chat/completions", "completion_window": "24h", "input_file_id": "file-e6c965b744c043ea937b7a67b2bccc21", "metadata": null, "in_progress_at": 1798228090}',1,2,1,0,1,0,1,0,NULL,0.0);
CREATE TABLE mercury_rows (
	job VARCHAR(64) NOT NULL,
	line INTEGER NOT NULL,
	custom_id TEXT,
	place VARCHAR(48) NOT NULL,
	request TEXT,
	outcome TEXT,
	PRIMARY KEY (job, line)
);
INSERT INTO "mercury_rows" VALUES('batch_ba1b5f5fb5984c6ea56410bda728557e',1,'r0','9a3cca41fb2254c6fb2254c6fb2254c60000000001',NULL,'[200,{"id":"chatcmpl-1","choices":[{"message":{"content":"old"}}],"usage":{"prompt_tokens":1,"completion_tokens":1,"prompt_tokens_details":{"cached_tokens":0}}}]');
INSERT INTO "mercury_rows" VALUES('batch_ba1b5f5fb5984c6ea56410bda728557e',2,'r1','516019e43aac8b063aac8b063aac8b060000000002','["/v1/chat/completions", {"model": "tiny", "messages": [{"role": "user", "content": "Question 1"}]}]',NULL);
CREATE TABLE mercury_version (
	format_version INTEGER NOT NULL
);
INSERT INTO "mercury_version" VALUES(1);
CREATE INDEX ix_mercury_files_expires ON mercury_files (expires);
CREATE INDEX ix_mercury_files_owner ON mercury_files (owner);
CREATE INDEX ix_mercury_jobs_owner ON mercury_jobs (owner);
CREATE INDEX ix_mercury_jobs_status ON mercury_jobs (status);
CREATE INDEX mercury_rows_in_order ON mercury_rows (job, place);
COMMIT;
