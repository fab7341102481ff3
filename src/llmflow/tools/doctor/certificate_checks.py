"""Checks the dates of the gateway's and the engines' TLS certificates, and the gateway's host names."""

from collections.abc import Iterator

from cryptography import x509

from llmflow.config.settings import Settings
from llmflow.gateway.certificates import NOTICE_DAYS
from llmflow.tools.doctor.findings import Finding, Subject

_DAY = 86_400
_MALFORMED = (ValueError, x509.InvalidVersion, x509.DuplicateExtension)  # OpenSSL still serves these


def check_certificates(settings: Settings, now: float) -> Iterator[Finding]:
    """Check the gateway's own certificate and its chain, if it serves HTTPS."""
    subject = Subject("certificates")
    if settings.tls is not None:
        try:
            own, *chain = x509.load_pem_x509_certificates(settings.tls.cert_pem.encode())
            yield _check_dates(
                subject, "the gateway's certificate", own, now, "renew tls.cert_file, and reload"
            )
            for link in chain:
                yield _check_dates(
                    subject, "a certificate of its chain", link, now, "put the current chain in cert_file"
                )
            yield _check_names(subject, own)
        except _MALFORMED:
            yield _malformed(subject, "a certificate in tls.cert_file")


def check_engine_certificate(subject: Subject, der: bytes, now: float) -> Finding:
    remedy = "renew what vLLM is given as --ssl-certfile"
    try:
        return _check_dates(subject, "its certificate", x509.load_der_x509_certificate(der), now, remedy)
    except _MALFORMED:
        return _malformed(subject, "its certificate")


def _malformed(subject: Subject, what: str) -> Finding:
    detail = f"{what} is not encoded as the standard says, so it is not fully checked"
    return subject.warn(
        "certificate", detail, "read it with `openssl x509 -text`; strict clients may refuse it"
    )


def _check_dates(
    subject: Subject, what: str, certificate: x509.Certificate, now: float, remedy: str
) -> Finding:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start.timestamp():
        detail = f"{what} is not valid until {start:%Y-%m-%d %H:%M} UTC"
        return subject.fail("certificate", detail, "check this machine's clock")
    if now > end.timestamp():
        return subject.fail("certificate", f"{what} expired on {end:%Y-%m-%d}", remedy)
    if now > end.timestamp() - NOTICE_DAYS * _DAY:
        return subject.warn("certificate", f"{what} expires on {end:%Y-%m-%d}", remedy)
    return subject.ok("certificate", f"{what} is valid until {end:%Y-%m-%d}")


def _check_names(subject: Subject, certificate: x509.Certificate) -> Finding:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        remedy = "have it issued again, with the gateway's host name as a subject alternative name"
        return subject.fail("names", "it names no host, so most clients will refuse it", remedy)
    hosts = [*names.get_values_for_type(x509.DNSName), *names.get_values_for_type(x509.IPAddress)]
    return subject.ok("names", f"clients must call the gateway {' or '.join(map(str, hosts))}")
