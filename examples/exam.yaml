questions:
  exam:
    question: "{{ question }}"
    choices_from: "[A, B, C, D]"
    gold: answer
