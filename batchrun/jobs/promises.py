"""Gathers what a job promises about each question's labels, from --agreement and from the keys of its task."""

from batchrun.core.errors import Refusal
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.manifests.catalogue import Catalogue, Form
from batchrun.quality.students.promises import Promise
from batchrun.tasks.task import Question

Promises = dict[str, tuple[Promise, ...]]  # By question id, which is "" for a question that has none.

_SINGLE_CHOICE_KINDS = ("letter", "name", "text", "auto")
_SETTINGS_THAT_NEED_THE_MODEL = ("evidence", "tap_layers", "pass1_logits")


def promises_of(job: Job, questions: Catalogue) -> Promises:
    """Return the promises of the questions that can have a student."""
    promises = {}
    for question_id, forms in questions.forms():
        asked = _asked_of(job, question_id or "")
        needs_every_label = any(promise.kind == "agreement" and promise.share == 1 for promise in asked)
        if asked and not needs_every_label and _can_have_student(job, question_id or "", forms):
            promises[question_id or ""] = asked
    return promises


def check_promises(job: Job, questions: Catalogue) -> None:
    """Refuse a promise that a student would make meaningless, and say which questions can have no student."""
    forms_by_id = {question_id or "": forms for question_id, forms in questions.forms() if forms}
    asking = [question_id for question_id in forms_by_id if _asked_of(job, question_id)]
    unsuited = [name for name in asking if not _can_have_student(job, name, forms_by_id[name])]
    if not asking and (job.student or "confidence" in job.given):
        console.warn("--student and --confidence have no effect without --agreement, or a question's own promise")
    if asking and unsuited == asking:
        raise Refusal(
            "--agreement needs a question that picks one of the same choices in every row, and this job has none; "
            "leave it out"
        )
    if asking and job.task_content and any(question.condition for question in job.task_content.questions.values()):
        raise Refusal("a promise cannot go with a question's 'if'; ask that question in a second pass, with 'where'")
    if unsuited:
        listed = ", ".join(f"'{question_id}'" for question_id in unsuited)
        console.say(f"the model answers every row of {listed}, since a student can only pick one of fixed choices")

    for question_id in promises_of(job, questions):
        question = _question_of(job, question_id)
        if question and question.prior == "batch":
            raise Refusal(
                "'prior: batch' changes labels after they are stored, so no agreement with them can be promised; "
                "remove 'prior' from the task, or leave out the promise"
            )
        head = job.attachments.heads.get(question_id)
        if head and head.centres is not None:
            raise Refusal("a saved student has no model to agree with; leave out the promise, or run the original task")
        for name in _SETTINGS_THAT_NEED_THE_MODEL:
            if job.defaults.get(name):
                raise Refusal(f"a student's rows would have no {name}; leave that out, or else the promise")


def could_have_student(job: Job, questions: Catalogue) -> bool:
    """Return whether --agreement would be of use to a job whose task or --questions asks the same of every row."""
    if not (job.task or job.questions):
        return False
    return any(_can_have_student(job, question_id or "", forms) for question_id, forms in questions.forms())


def _question_of(job: Job, question_id: str) -> Question | None:
    return job.task_content.questions.get(question_id) if job.task_content else None


def _asked_of(job: Job, question_id: str) -> tuple[Promise, ...]:
    """Return what the user asks to be promised. A question's own `agreement` overrides the job's."""
    question = _question_of(job, question_id) or Question()
    agreement = question.agreement or job.agreement
    promises = [Promise("agreement", agreement)] if agreement else []
    promises += [Promise("recall", share, option) for option, share in sorted((question.recall or {}).items())]
    promises += [Promise("precision", share, option) for option, share in sorted((question.precision or {}).items())]
    return tuple(promises)


def _can_have_student(job: Job, question_id: str, forms: list[Form]) -> bool:
    question = _question_of(job, question_id)
    if question and question.choices is None:
        return False
    return any(is_single_choice(form.kind) for form in forms)


def is_single_choice(kind: str) -> bool:
    """Return whether a request of this kind picks one of its own choices, which is what a student can do."""
    return kind in _SINGLE_CHOICE_KINDS
