"""A certificate authority and certificates for loopback, made for one test run."""

from pathlib import Path
from typing import NamedTuple

import trustme


class Certificates(NamedTuple):
    tls_ca: Path
    tls_cert: Path
    tls_key: Path

    def flags(self):
        return ["--tls-ca", self.tls_ca, "--tls-cert", self.tls_cert, "--tls-key", self.tls_key]


def make_certificates(folder):
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1", "localhost")
    files = Certificates(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
    authority.cert_pem.write_to_path(files.tls_ca)
    issued.cert_chain_pems[0].write_to_path(files.tls_cert)
    issued.private_key_pem.write_to_path(files.tls_key)
    return files
