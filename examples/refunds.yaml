id: ticket
where: team_label == "billing" or facts_amount > 100
document: "{{ body }}"
questions:
  refund:
    question: Does the customer ask for money back?
    choices: [yes, no]
