"""A certificate authority and a certificate for loopback."""

import subprocess

from tests.support.environment import find_program


def create_certificates(directory):
    """Write them into `directory`, valid for 30 days, and return the `node.tls` settings."""

    def create_certificate(name, options):
        command = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        openssl = find_program("openssl", "OpenSSL")
        subprocess.run([openssl, *command.split()], cwd=directory, check=True, capture_output=True)

    create_certificate("ca", "-addext keyUsage=keyCertSign")
    create_certificate(
        "node",
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        "-CA ca.pem -CAkey ca.key",
    )
    return {"certificate": "node.pem", "key": "node.key", "authority": "ca.pem"}
