id: ticket
document: "{{ body }}"
questions:
  team:
    question: Which team should handle this?
    choices: [billing, shipping, other]
  refund:
    if: team_label == "billing"
    question: Does the customer ask for money back?
    choices: [yes, no]
