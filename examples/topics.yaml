document: "{{ text }}"
questions:
  topic:
    question: What is this request about?
    choices: [banking, travel, food, cars, work]
    gold: topic
