"""Recognises the names of files that usually hold credentials. Such files stay out of sandboxes."""

import re

_SECRET = (
    rb"(?is)\.env|\.env\..*|.*\.env|\.envrc|[._]netrc|\.npmrc|\.pypirc|\.pgpass|\.htpasswd|\.git-credentials"
    rb"|\.ssh|\.aws|\.gnupg|\.kube|kubeconfig|id_(rsa|dsa|ecdsa|ed25519)(_\w+)?|.*\.tfstate(\.backup)?"
    rb"|.*\.(pem|key|p12|pfx|jks|keystore|kdbx|ppk|tfvars)"
    rb"|\.?(secrets?|credentials)\.(json|ya?ml|toml|ini|txt)|(service[-_]account|client_secret).*\.json"
)
_TEMPLATE_SUFFIXES = (b".example", b".sample", b".template", b".dist")


def looks_secret(name: bytes) -> bool:
    """Whether a file or a folder of this name usually holds credentials."""
    return re.fullmatch(_SECRET, name) is not None and not name.endswith(_TEMPLATE_SUFFIXES)


def is_secret_path(path: bytes) -> bool:
    """Whether a file, or a folder on the way to it, is named like a secret."""
    return any(map(looks_secret, path.split(b"/")))
