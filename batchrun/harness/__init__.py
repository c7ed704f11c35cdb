"""A back end for EleutherAI's lm-evaluation-harness, called "the harness" here. It needs the extra `lm-eval`.

Importing `batchrun.harness.model` registers the back end under the name "batchrun".
"""
