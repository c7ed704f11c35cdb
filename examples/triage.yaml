id: ticket
where: lang == "en"
document: "Subject: {{ subject }}\n\n{{ body }}"
questions:
  team:
    question: Which team should handle this?
    choices: [billing, shipping, other]
    gold: assigned_team
  facts:
    question: Give the order number and the amount, as JSON.
    max_tokens: 48
    json_schema:
      type: object
      properties:
        order: {type: string, pattern: "^A-[0-9]{4}$"}
        amount: {type: number}
      required: [order, amount]
      additionalProperties: false
