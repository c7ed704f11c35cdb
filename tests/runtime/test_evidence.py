from batchrun.runtime.evidence import best_sentences, sentence_spans


def test_sentences_in_several_scripts():
    text = ' Dr. J. Smith paid 3.5 euros, i.e. little. "Why?" Él no.\n\n- a list\n***\n今天下雨。明天晴。'
    assert [text[start:end] for start, end in sentence_spans(text)] == [
        "Dr. J. Smith paid 3.5 euros, i.e. little.",
        '"Why?"',
        "Él no.",
        "- a list",
        "今天下雨。",
        "明天晴。",
    ]


def test_rare_words_outweigh_common_ones():
    document = "It is the way of the town. It is the end of the road. Tenants pay 900. It is the top of the hill."
    first, _ = best_sentences(document, "What is it the tenant pays?", "900", 2)
    assert first["text"] == document[first["start"] : first["end"]] == "Tenants pay 900."
    assert best_sentences("今天下雨。明天是晴天。", "哪天是晴天", "", 1)[0]["text"] == "明天是晴天。"
    assert best_sentences("", "a", "b", 3) == []
