long: chunks
chunk_tokens: 1024  # Without it, a chunk is as long as the model allows.
questions:
  return:
    question: Must confidential information be returned or destroyed?
    choices: [yes, no]
    merge: any
