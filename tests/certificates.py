"""TLS files from an authority of the test's own."""

import ssl

import trustme


class Authority:
    def __init__(self, folder, host="127.0.0.1"):
        self._ca, self._host = trustme.CA(), host
        self.certfile, self.keyfile, self.ca_certs = (
            folder / name for name in ("my server.crt", "my server.key", "ca.crt")
        )
        self._ca.cert_pem.write_to_path(self.ca_certs)
        self.issue()

    def issue(self):
        """Write the server a new key and certificate. Returns that as a client sees it."""
        issued = self._ca.issue_cert(self._host)
        issued.private_key_pem.write_to_path(self.keyfile)
        issued.cert_chain_pems[0].write_to_path(self.certfile)
        return ssl.PEM_cert_to_DER_cert(self.certfile.read_text())

    def client(self, signed_by=None):
        """A context that trusts the server, and has a certificate from that authority."""
        context = ssl.create_default_context(cafile=self.ca_certs)
        if signed_by:
            signed_by._ca.issue_cert("client.test").configure_cert(context)
        return context
