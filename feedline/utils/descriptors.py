"""Names a lack of file descriptors, which would otherwise be blamed on whatever was being opened."""

import errno
import resource

from feedline.errors import SetupError


def raise_if_out_of_descriptors(error: BaseException, action: str) -> None:
    number = getattr(error, "errno", None)
    if number == errno.EMFILE:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise SetupError(
            f"cannot {action}: too many open files; this process has used all of its {limit:,} file descriptors. "
            "Raise the limit with `ulimit -n`, or close the files that the program no longer needs."
        ) from None
    if number == errno.ENFILE:
        raise SetupError(
            f"cannot {action}: too many open files; this machine has run out of file descriptors. "
            "Raise the system's limit, or end the programs that hold them."
        ) from None
