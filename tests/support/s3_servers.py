"""Real S3 servers on loopback, with their calls home turned off."""

import json
import os
import subprocess
from contextlib import suppress

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from framequeue.local.programs import conda_program
from tests.support.servers import CACHE, eventually, free_port

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class S3Server:
    def __init__(self, site, kind, bucket, variables=None, region="us-east-1"):
        self._variables = variables or {}
        self.access_key, self.secret_key, self.port = f"{kind}-user", f"{kind}-password", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.bucket = bucket
        self._site, self._kind, self._folder = site, kind, site.folder / kind
        self._folder.mkdir()
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            region_name=region,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(retries={"total_max_attempts": 1}),
        )
        self.start()

    def start(self):
        self.process = self._minio() if self._kind == "minio" else self._seaweedfs()
        eventually(self._takes_writes, 120, alive=self.process)

    def keys(self, prefix):
        return {x["Key"] for x in self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])}

    def bytes_written(self):
        """By the server's process, to its connections and files alike."""
        return psutil.Process(self.process.pid).io_counters().write_chars

    def _takes_writes(self):
        with suppress(BotoCoreError, ClientError):
            with suppress(ClientError):
                self.client.create_bucket(Bucket=self.bucket)
            return self.client.put_object(Bucket=self.bucket, Key="probe", Body=b"x")

    def _minio(self):
        program = conda_program("minio-server", "2025.01.20.14.49.07", "minio", CACHE)
        variables = {"MINIO_ROOT_USER": self.access_key, "MINIO_ROOT_PASSWORD": self.secret_key}
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(self._site.folder)}
        command = [program, "server", self._folder, "--address", f"127.0.0.1:{self.port}"]
        return self._site.spawn(command, env=os.environ | variables | self._variables, **QUIET)

    def _seaweedfs(self):
        credentials = [{"accessKey": self.access_key, "secretKey": self.secret_key}]
        identities = {"identities": [{"name": "test", "credentials": credentials, "actions": ["Admin"]}]}
        (config := self._folder / "s3.json").write_text(json.dumps(identities))
        options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": self._folder, "master.telemetry": "false"}
        options |= {"s3": "true", "s3.config": config, "s3.port": self.port, "s3.port.iceberg": 0}
        options |= {"master.volumeSizeLimitMB": 128, "volume.max": 32, "volume.preStopSeconds": 0}
        options |= {"master.peers": "none", "s3.port.grpc": free_port()}
        options |= {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        }
        command = [conda_program("seaweedfs", "4.18", "weed", CACHE), "server"]
        return self._site.spawn(command + [f"-{name}={x}" for name, x in options.items()], cwd=self._folder, **QUIET)
