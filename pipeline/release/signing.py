"""P-256 signatures of an artifact, in the OpenSSF model-signing format, and of a release's index. All is offline."""

import base64
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.artifact.index import Index, Signature
from pipeline.errors import BuildError, install_hint
from pipeline.store.digest import hash_bytes
from pipeline.store.files import json_bytes, read_json
from pipeline.store.text import read_text
from pipeline.util.settings import setting

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import ec

SIGNATURE_FILE = "model.sig"
PIN_FILE = ".zoomake-key.json"
"""Where a pulled folder remembers its key."""

_PASSWORD = "ZOOMAKE_KEY_PASSWORD"
_MAX_KEY_BYTES = 1 << 20
_STATEMENT = "application/vnd.in-toto+json"
_INDEX = "application/vnd.zoomake.index+json"
_MAKE_KEYS = (
    "make a pair with `openssl ecparam -name prime256v1 -genkey -noout -out KEY.pem` "
    "and `openssl ec -in KEY.pem -pubout -out KEY.pub`"
)


@dataclass(frozen=True)
class PublicKey:
    _key: "ec.EllipticCurvePublicKey"

    @classmethod
    def read(cls, file: str) -> "PublicKey":
        return cls.parse(_pem_in(file), file)

    @classmethod
    def parse(cls, pem: str, where: str) -> "PublicKey":
        return cls(_load(pem, where, private=False))

    @property
    def pem(self) -> str:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        return self._key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()

    @property
    def fingerprint(self) -> str:
        """As model-signing names a key."""
        return hash_bytes(self.pem.encode())

    def has_signed(self, index: bytes) -> bool:
        """It takes the file's own bytes, as a parsed index has gained whatever fields this release of zoomake knows."""
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec

        try:
            signature = json.loads(index)["signature"]
            value = base64.b64decode(signature["value"])
            self._key.verify(value, _index_message(index, signature["serial"]), ec.ECDSA(hashes.SHA256()))
        except (InvalidSignature, LookupError, TypeError, ValueError):
            return False
        return True


@dataclass(frozen=True)
class PrivateKey:
    _key: "ec.EllipticCurvePrivateKey"

    @classmethod
    def read(cls, file: str) -> "PrivateKey":
        return cls(_load(_pem_in(file), file, private=True))

    @property
    def public(self) -> PublicKey:
        return PublicKey(self._key.public_key())

    def sign_artifact(self, name: str, files: Mapping[str, str]) -> bytes:
        """A Sigstore bundle over these hashes, the same bytes each time."""
        listed = sorted(files.items())
        root = hash_bytes(b"".join(bytes.fromhex(sha256) for _, sha256 in listed))
        statement = {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": name, "digest": {"sha256": root}}],
            "predicateType": "https://model_signing/signature/v1.0",
            "predicate": {
                "serialization": {
                    "method": "files",
                    "hash_type": "sha256",
                    "allow_symlinks": False,
                    "ignore_paths": [SIGNATURE_FILE, PIN_FILE],
                },
                "resources": [{"name": file, "algorithm": "sha256", "digest": sha256} for file, sha256 in listed],
            },
        }
        payload = json_bytes(statement)
        return json_bytes(
            {
                "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
                "verificationMaterial": {"publicKey": {"hint": self.public.fingerprint}, "tlogEntries": []},
                "dsseEnvelope": {
                    "payload": base64.b64encode(payload).decode(),
                    "payloadType": _STATEMENT,
                    "signatures": [{"sig": self._sign(_dsse_message(_STATEMENT, payload)), "keyid": ""}],
                },
            }
        )

    def sign_index(self, index: Index, last: Signature | None) -> Signature:
        """`last` is this key's signature of the release before. It is kept if the index is the same."""
        if last and self.public.has_signed(json_bytes({**index, "signature": last})):
            return last
        # By the clock, so that serials still rise after someone has deleted the index or put an old one back.
        serial = max(time.time_ns() // 10**6, last["serial"] + 1 if last else 0)
        value = self._sign(_index_message(json_bytes(index), serial))
        return Signature(key=self.public.fingerprint, serial=serial, value=value)

    def _sign(self, message: bytes) -> str:
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec

        signature = self._key.sign(message, ec.ECDSA(hashes.SHA256(), deterministic_signing=True))
        return base64.b64encode(signature).decode()


def is_from_zoomake(signature: Path) -> bool:
    """Whether `sign_artifact` wrote this file. The user may have signed the folder with another tool."""
    try:
        statement = json.loads(base64.b64decode(read_json(signature)["dsseEnvelope"]["payload"]))
        return PIN_FILE in statement["predicate"]["serialization"]["ignore_paths"]
    except (LookupError, TypeError, ValueError):
        return False


def _index_message(index: bytes, serial: int) -> bytes:
    """The signature lies inside the index, so that both are replaced in one step. It covers all the rest."""
    signed = {key: value for key, value in json.loads(index).items() if key != "signature"} | {"serial": serial}
    return _dsse_message(_INDEX, json.dumps(signed, sort_keys=True, separators=(",", ":")).encode())


def _dsse_message(payload_type: str, payload: bytes) -> bytes:
    """The type is signed too, so a signature of one kind of document never passes for that of another."""
    return f"DSSEv1 {len(payload_type)} {payload_type} {len(payload)} ".encode() + payload


def _pem_in(file: str) -> str:
    if not file.strip() or "-----BEGIN" in file:  # the key itself must not be quoted in the error
        raise BuildError("a key is given by the name of its file", fix="name the file, or pass <(printenv VARIABLE)")
    return read_text(Path(file).expanduser(), file, _MAX_KEY_BYTES)


def _load(pem: str, where: str, *, private: bool) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
    except ImportError:
        raise BuildError("signatures need the cryptography package", fix=install_hint("signing")) from None

    is_encrypted = private and "ENCRYPTED" in pem
    try:
        if private:
            password = setting(_PASSWORD).encode() if is_encrypted else None
            key: Any = serialization.load_pem_private_key(pem.encode(), password)
        else:
            key = serialization.load_pem_public_key(pem.encode())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        if is_encrypted:
            fix = f"put its password in {_PASSWORD}"
            raise BuildError(
                "the key is encrypted, and its password is missing or wrong", where=where, fix=fix
            ) from None
        kind = "private" if private else "public"
        raise BuildError(f"this is no {kind} key in PEM form", where=where, fix=_MAKE_KEYS) from None
    if not hasattr(key, "curve") or key.curve.name != "secp256r1":
        raise BuildError("this is no P-256 key", where=where, fix=_MAKE_KEYS)
    return key
