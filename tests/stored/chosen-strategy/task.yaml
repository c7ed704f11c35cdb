document: "{{ text }}"
questions:
  q:
    question: by
    choices: [rent, river]
