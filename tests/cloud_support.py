"""Keeping store clients and credential chains on loopback."""

import os

_PREFIXES = ("AWS_", "BOTO_", "GOOGLE_", "GCE_", "CLOUDSDK_", "AZURE_", "IDENTITY_", "MSI_")
_URLS = [
    "AWS_ENDPOINT_URL",  # boto3 takes it for STS and single sign-on too.
    "AWS_STS_ENDPOINT",
    "AWS_METADATA_ENDPOINT",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT",
    "GOOGLE_BASE_URL",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_MSI_ENDPOINT",
    "AZURE_AUTHORITY_HOST",
]
_FILES = [
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "BOTO_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "CLOUDSDK_CONFIG",
]


def confine_clouds(patch, address, absent):
    """Hide the developer's credentials, and point every default endpoint at `address`."""
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        patch.delenv(name)
    variables = {
        **dict.fromkeys(_URLS, f"http://{address}"),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        **dict.fromkeys(_FILES, str(absent)),
        **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"], "true"),
    }
    for name, value in variables.items():
        patch.setenv(name, value)
