"""Signing keys, and the makers' own tools as oracles for signatures and bills of materials."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_keys(stem, key=None, password=None):
    """The paths of a new private key and its public one."""
    key, pem = key or ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    private, public = stem.with_suffix(".pem"), stem.with_suffix(".pub")
    private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, public


def verify_with_model_signing(folder, public):
    """Raises a ValueError unless the folder holds exactly the signed files."""
    from model_signing import verifying  # it is slow to import

    verifying.Config().use_elliptic_key_verifier(public_key=public).verify(folder, folder / "model.sig")


def bom_errors(release):
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    return JsonStrictValidator(SchemaVersion.V1_6).validate_str((release / "bom.cdx.json").read_text())
