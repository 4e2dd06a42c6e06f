"""A store's errors, sorted by what may help and put into words."""

import re
from dataclasses import dataclass

from shardserve_client.errors import DataError, ShardserveError

from .connection import PREFIXES, no_credentials
from .protocol import ObjectError

_BAD_IDENTITY = {
    "AuthenticationFailed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_ARCHIVED = {"InvalidObjectState", "BlobArchived"}
_WRONG_REGION = {
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "PermanentRedirect",
}
_FOR_CREDENTIALS = re.compile("token request|AssumeRoleWithWebIdentity")
_NOT_A_RANGE = re.compile("non-partial response|Header missing")
_UNADDRESSABLE = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")
_ODD_KEY = "its key has an empty, '.' or '..' part, or a control character"


def is_addressable(key: str) -> bool:
    """Whether obstore can ask for it. Stores allow any key."""
    return not _UNADDRESSABLE.search(key)


@dataclass(frozen=True)
class Failure:
    """A request that failed, after obstore's own retries."""

    url: str
    verb: str
    key: str
    error: Exception

    @property
    def status(self) -> int:
        """The HTTP status, or 0. obstore's types tell few apart, and none for a listing."""
        if response := getattr(self.error, "response", None):  # boto3's
            return int(response["ResponseMetadata"]["HTTPStatusCode"])
        found = re.search(r"status code: (\d{3})", str(self.error))
        return int(found[1]) if found else 0

    @property
    def reason(self) -> str:
        """Without the request's URL or the store's whole response, which may hold a signature."""
        if response := getattr(self.error, "response", None):
            return str(response["Error"].get("Code"))
        text = str(self.error)
        if found := re.search(r'<Code>([\w.]+)</Code>|message: "([^"]+)"', text):
            return found[1] or found[2]
        first = re.sub(r"\?\S+", "", text.partition("\n")[0])
        return first.rpartition(" - ")[2][:300].rstrip(".: ")

    @property
    def is_of_region(self) -> bool:
        return self.reason in _WRONG_REGION or "redirect without LOCATION" in str(self.error)

    @property
    def is_of_credentials(self) -> bool:
        """Whether other credentials might do better."""
        is_denied = self.status == 403 and self.reason not in _ARCHIVED
        return is_denied or self._is_of_identity

    @property
    def _is_of_identity(self) -> bool:
        from obstore.exceptions import UnauthenticatedError

        is_typed = isinstance(self.error, UnauthenticatedError)
        return is_typed or self.status == 401 or self.reason in _BAD_IDENTITY

    def refusal(self, is_anonymous: bool, has_responded: bool) -> ShardserveError | None:
        """None in an outage."""
        from obstore.exceptions import InvalidPathError

        status, reason, text = self.status, self.reason, str(self.error)
        if status in (408, 429) or status >= 500 or reason == "RequestTimeout":
            return None
        if _FOR_CREDENTIALS.search(text):  # If there were some, this was their renewal.
            return None if has_responded else no_credentials(self.url, reason)
        if status == 404 and (
            self.verb != "read" or reason in ("NoSuchBucket", "ContainerNotFound")
        ):
            return DataError(f"The bucket {self.url} does not exist.", "no_bucket")
        if self.verb == "read" and (error := self._of_object()):
            return error
        place = f"{self.verb} {self.url}/{self.key}"
        hint = f"Check the {PREFIXES[self.url.partition(':')[0]]}* variables."
        if status and self.is_of_credentials:
            message = f"The credentials were refused when trying to {place} ({reason}). {hint}"
            if is_anonymous:
                message = f"Cannot {place} without credentials ({reason}): it is not public."
            elif not has_responded:
                message += " For a public bucket, give --anonymous."
            if self.verb == "read" and not self._is_of_identity:
                return ObjectError.because(f"access to it is denied ({reason})", message)
            return DataError(message, "store_refused")
        if isinstance(self.error, InvalidPathError):
            found = re.search(r'Path "(.*?)"', text, re.S)
            key = repr(found[1]) if found else "an object"
            return DataError(f"Cannot {place} for {key}: {_ODD_KEY}. Rename it.", "store_refused")
        is_misconfigured = isinstance(self.error, ValueError) or "builder error" in text
        if status or is_misconfigured or self.is_of_region:
            return DataError(f"Cannot {place}: {reason}. {hint}", "store_refused")
        return None

    def _of_object(self) -> ObjectError | None:
        from obstore.exceptions import PreconditionError

        url = f"{self.url}/{self.key}"
        if not is_addressable(self.key):
            why, url = _ODD_KEY, repr(url)
        elif isinstance(self.error, FileNotFoundError | PreconditionError) or self.status == 416:
            message = f"{url} has changed or been deleted since it was listed."
            return ObjectError.because("it has changed since it was listed", message, "changed")
        elif self.reason in _ARCHIVED:
            why = f"it is archived, and has to be restored ({self.reason})"
        elif _NOT_A_RANGE.search(str(self.error)):
            why = (
                "the store gives no ranges of it, as with Content-Encoding: gzip; upload it "
                f"without that ({self.reason})"
            )
        elif self.status >= 400 and not (self.is_of_credentials or self.is_of_region):
            why = f"the store refuses it ({self.reason})"
        else:
            return None
        return ObjectError.because(why, f"Cannot read {url}: {why}.")
