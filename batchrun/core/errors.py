"""The exceptions and error codes for a failed job (`JobError`) and for a single failed request (`RowError`)."""

from enum import StrEnum

_MAX_QUOTED_CHARACTERS = 300


class JobError(Exception):
    """The job cannot go on. The message is one line, written for the user."""

    exit_status = 1


class Refusal(JobError):
    """A flag, file or model was refused before any work."""

    exit_status = 2


class ErrorCode(StrEnum):
    """Values of the `error_code` column. They are stored, so they never change."""

    UNREADABLE_LINE = "unreadable_line"
    BAD_ID = "bad_id"
    BAD_QUESTIONS = "bad_questions"
    MISSING_FIELD = "missing_field"
    BAD_FIELD = "bad_field"
    UNSUPPORTED = "unsupported"
    UNREADABLE_DOCUMENT = "unreadable_document"
    UNREADABLE_IMAGE = "unreadable_image"
    TEMPLATE_FAILED = "template_failed"
    UNSTABLE_LETTERS = "unstable_letters"
    CONSTRAINT_FAILED = "constraint_failed"
    TOO_LONG = "too_long"
    CACHE_TOO_SMALL = "cache_too_small"
    NON_FINITE_LOGITS = "non_finite_logits"
    WORKER_CRASHED = "worker_crashed"


# "Faults" are errors that may be caused by a broken machine or model rather than by the request, and so hit every row.
FAULT_CODES = (ErrorCode.CACHE_TOO_SMALL, ErrorCode.NON_FINITE_LOGITS, ErrorCode.WORKER_CRASHED)


class RowError(Exception):
    """One request failed, but the job continues. `problem` says what is wrong and how to fix it."""

    def __init__(self, code: ErrorCode, field: str | None, problem: str) -> None:
        super().__init__(code, field, problem)
        self.code = code
        self.field = field
        self.problem = problem

    def describe(self, origin: str) -> str:
        """Return the message for the user. `origin` says where the request came from, and may be empty."""
        places = []
        if origin:
            places.append(origin)
        if self.field:
            places.append(f"field '{self.field}'")
        if not places:
            return self.problem
        return f"{', '.join(places)}: {self.problem}"


def changed_during_run(what: str) -> JobError:
    """Return the error for an input file that was edited while the job was reading it."""
    return JobError(f"{what} changed during the run; finished rows are stored, so run the same command again")


def one_line(error: BaseException) -> str:
    """Return a library's exception as one short line, to be quoted in a message of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    return text[: _MAX_QUOTED_CHARACTERS - len("...")] + "..."
