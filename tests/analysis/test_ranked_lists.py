"""Every sequence that a call returned is judged. The oracles are `generate` and brute force."""

import copy
import itertools
import math

import pytest
import torch
import transformers as tf

import beamviz
from tests.support import chat, tiny
from tests.support.catalogue import EOS, random_items, ranked, recommender, trie

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
RANKING = {"length_penalty": 0.0, "max_new_tokens": 3}


@pytest.fixture(scope="module")
def shop():
    model, items, rows = recommender(items=150, codes=16, steps=40, width=32)
    return model, items, rows[:40]


def by_generate(model, items, prompt, width, count):
    settings = {"num_beams": width, "num_return_sequences": count, "prefix_allowed_tokens_fn": trie(items, len(prompt))}
    return [list(tokens) for tokens, _ in tiny.generated(model, prompt, **settings, **RANKING)]


def captured(model, prompts, **settings):
    with beamviz.capture() as runs:
        output = model.generate(torch.tensor(prompts), **RANKING | settings)
    return runs, output[:, len(prompts[0]) :].tolist()


def causes(findings):
    return [(finding.kind, finding.setting) for finding in findings if finding.is_cause]


def test_a_text_among_the_returned_ones_is_found_at_its_rank():
    table = torch.tensor([[0, 0, 0, 1.0]] * 3 + [[0.5, 0.3, 0.2, 0]]).log()
    settings = {"num_beams": 2, "eos_token_id": 3, "max_new_tokens": 4}
    two = beamviz.Search(lambda ids: table[ids[:, -1]], ".", list("abc."), num_return_sequences=2, **settings)
    assert [(two.why_not(text).verdict, two.why_not(text).result_rank) for text in "abc"] == [
        ("found", 1),
        ("found", 2),
        ("model_error", None),
    ]
    assert two.why_not("c").best_score == pytest.approx(math.log(0.3) / 2)
    assert two.fork(num_return_sequences=1).why_not("b").verdict == "model_error"
    assert (two.diagnose(expected="b").symptoms, two.diagnose(expected="c").symptoms) == ((), ("unexpected",))


def test_verdicts_widths_fixes_and_comparisons_go_by_the_last_result(shop):
    model, items, rows = shop
    seen = set()
    for prompt, _ in rows[:4]:
        search = beamviz.Search(model, prompt, choices=items, num_beams=5, num_return_sequences=5, **RANKING).run()
        returned, scores = by_generate(model, items, prompt, 5, 5), dict(ranked(model, prompt, items))
        for item in map(list, list(scores)[:9]):
            answer, is_better = search.why_not(item), scores[*item] > scores[*returned[-1]]
            assert answer.verdict == ("found" if item in returned else "search_error" if is_better else "model_error")
            assert answer.result_rank == (returned.index(item) + 1 if item in returned else None)
            if answer.verdict == "search_error" and "search_error" not in seen:
                width = next((n for n in range(5, 21) if item in by_generate(model, items, prompt, n, 5)), None)
                answer = search.why_not(item, max_width=20, fix=True, progress=False)
                assert answer.width == width
                assert all(search.seek(0).fork(**fix.settings).why_not(item).result_rank for fix in answer.fixes)
                assert width is None or answer.fixes
                wide = search.seek(0).fork(num_beams=20)
                assert beamviz.compare(search, wide).dropped[0].outcome == "pruned"
                assert causes(beamviz.compare(wide, search).causes) == [("setting", "num_beams")]
            seen.add(answer.verdict)
    assert len(seen) == 3


def test_the_audit_counts_hits_as_generate_and_brute_force_do(shop, tmp_path):
    model, items, rows = shop
    settings = {"choices": items, "num_beams": [2, 5, 30], "num_return_sequences": 5, "progress": False, **RANKING}
    audit = beamviz.audit(model, rows, exact=True, metric="ndcg@5", out=tmp_path / "journal", **settings)
    ranking, table = audit.summary["ranking"], audit.to_dataframe()

    def ranks(lists):
        return [each.index(item) + 1 if item in each else 0 for each, (_, item) in zip(lists, rows, strict=True)]

    def figures(ranks):
        ndcg = sum(1 / math.log2(rank + 1) for rank in ranks if rank)
        return pytest.approx([sum(map(bool, ranks)) / len(rows), ndcg / len(rows)])

    exact = ranks([list(item) for item, _ in ranked(model, prompt, items)[:5]] for prompt, _ in rows)
    assert [ranking["exact"]["hit"], ranking["exact"]["ndcg"]] == figures(exact)
    lost = {}
    for (width, found), swept in zip(ranking["widths"].items(), audit.summary["sweep"]["settings"], strict=True):
        expected = ranks(by_generate(model, items, prompt, width, min(5, width)) for prompt, _ in rows)
        assert table[table.num_beams == width].result_rank.fillna(0).tolist() == expected
        assert [found["hit"], found["ndcg"]] == figures(expected)
        assert swept["score"] == pytest.approx(100 * found["ndcg"])
        lost[width] = sum(bool(true and not own) for true, own in zip(exact, expected, strict=True))
        assert found["lost"] == lost[width] == sum(found["lost_at_step"].values())
    assert lost[2] > lost[30] == 0
    assert ranking["smallest_width"] == min(width for width in lost if not lost[width])

    without_exact = beamviz.audit(model, rows[:8], **settings)
    assert "lost hits, at most" in str(without_exact)
    assert "NDCG@5" in [each.text for each in without_exact.figure().layout.annotations]
    with pytest.raises(ValueError, match="holds another audit"):
        beamviz.audit(model, rows, exact=True, out=tmp_path / "journal", **settings | {"choices": items[::-1][1:]})
    with pytest.raises(ValueError, match="num_return_sequences=10"):
        beamviz.audit(model, rows, metric="hit@10", **settings)


def test_inherited_sampling_that_leaves_filler_is_the_cause(shop):
    model, items, rows = copy.deepcopy(shop[0]), *shop[1:]
    model.generation_config.update(do_sample=True, top_k=3, top_p=0.8)
    prompts = [prompt for prompt, _ in rows[:2]]
    settings = {"num_beams": 20, "num_return_sequences": 20, "prefix_allowed_tokens_fn": trie(items, 15)}
    torch.manual_seed(0)
    scored = model.generate(
        torch.tensor(prompts), return_dict_in_generate=True, output_scores=True, **settings, **RANKING
    )
    is_filler = (scored.sequences_scores[20:] < -1e8).tolist()
    torch.manual_seed(0)
    runs, received = captured(model, prompts, **settings)

    assert any(is_filler)
    assert [result.finish_reason == "filler" for result in runs[1].results] == is_filler
    assert all(
        row[: len(each.tokens)] == list(each.tokens) for row, each in zip(received[20:], runs[1].results, strict=True)
    )
    assert not any("batch" in notice for notice in runs[1].notices)
    findings = runs[1].diagnose()
    assert causes(findings) == [("setting", "do_sample")]
    assert "top_k=3" in findings[0].sentence
    assert runs.report(progress=False).counts["failed"] == 2


@pytest.mark.parametrize("symptom", ["filler", "masked"])
def test_fewer_items_than_results(shop, symptom, tmp_path):
    model, items, rows = shop
    following = trie(items[:6], 15)

    def finite_mask(ids, scores):
        mask = torch.full_like(scores, -1e6)
        for row, text in enumerate(ids):
            mask[row, following(0, text)] = 0
        return scores + mask

    constraint = {"logits_processor": [finite_mask]} if symptom == "masked" else {"prefix_allowed_tokens_fn": following}
    runs, _ = captured(model, [rows[0][0]], num_beams=10, num_return_sequences=10, **constraint)
    [notice] = runs[0].notices
    assert ("lets through 4 results" if symptom == "masked" else "only 6 results") in notice
    for findings in (runs[0].diagnose(), runs[0].diagnose(choices=items[:6])):
        assert symptom in findings.symptoms
        assert (causes(findings), findings.fix.settings["num_return_sequences"]) == (
            [("too_few_results", "num_return_sequences")],
            6,
        )
    runs.save(tmp_path / "runs")
    assert beamviz.load(tmp_path / "runs")[0].results == runs[0].results
    assert len(runs[0].results) == 10


def test_a_constraint_that_allows_too_much_or_too_little_is_named_with_a_prefix(shop):
    model, items, rows = shop
    prompt, settings = rows[0][0], {"num_beams": 20, "num_return_sequences": 20}
    after = {}
    for item in items:
        for token, following in itertools.pairwise(item):
            after.setdefault(token, set()).add(following)

    def by_last_token(_, ids):
        return sorted(after.get(int(ids[-1]), [EOS]) if len(ids) > 15 else {item[0] for item in items})

    runs, received = captured(model, [prompt], prefix_allowed_tokens_fn=by_last_token, **settings)
    [cause] = runs[0].diagnose(choices=items)
    invalid = [row for row in received if row not in items]
    assert (cause.kind, cause.is_cause) == ("constraint", True)
    assert f"the choices lack {len(invalid)}," in cause.sentence
    assert any(f"After “{row[0]} {row[1]}”, prefix_allowed_tokens_fn allows" in cause.sentence for row in invalid)
    assert all(list(result.tokens) in items for result in cause.fixed.results)
    assert list(runs.report(choices=items, progress=False).causes) == ["constraint"]

    best = list(ranked(model, prompt, items)[0][0])
    runs, _ = captured(model, [prompt], prefix_allowed_tokens_fn=trie([x for x in items if x != best], 15), **settings)
    assert "forbids" in runs[0].diagnose(choices=items)[0].sentence
    runs, _ = captured(model, [prompt], prefix_allowed_tokens_fn=trie(items, 15), **settings)
    assert runs.report(choices=items, progress=False).ok
    assert runs[0].diagnose(choices=items) == []
    runs, _ = captured(model, [prompt], **settings)
    assert "Nothing keeps the call to them" in runs[0].diagnose(choices=items)[0].sentence


def test_a_choice_is_a_whole_text_and_any_other_gets_the_nearest():
    search = tiny.on_table(choices=["the", "the dog", "a cat"], num_beams=1)
    assert search.run().results[0].text == "the dog </s>"
    assert search.why_not("the").verdict != "found"
    assert search.why_not("a").verdict == "search_error"  # it begins a choice
    answer = search.why_not("a dog")
    assert (answer.verdict, answer.rule) == ("banned", "choices")
    assert "is not one of the choices. The nearest of them are: “the dog”" in str(answer)


@pytest.mark.parametrize("banned", [[], [8]])
def test_instead_of_adds_up_the_spellings_of_both_texts(banned):
    pieces = [b"<s>", b"</s>", b'"', b"a", b"b", b"ab", b'"a', b'b"', b"ba", b'"b']
    logits = torch.randn(10, 10, generator=torch.Generator().manual_seed(0))
    for before, token in [(0, 2), (2, 5), (5, 2)]:
        logits[before, token] += 4
    settings = {"num_beams": 1, "max_new_tokens": 5, "suppress_tokens": banned or None}
    search = beamviz.Search(lambda ids: logits[ids[:, -1]], [0], list("0123456789"), **settings)
    vocabulary = search.record.vocabulary
    vocabulary.pieces, vocabulary.trims = dict(enumerate(pieces)), False
    vocabulary.unwritable, vocabulary.encode = lambda text: [], lambda text, start: []
    assert search.run().results[0].text.startswith('"ab"')

    table = logits.index_fill(1, torch.tensor(banned, dtype=torch.int64), -math.inf).softmax(1).tolist()
    texts = {
        tokens: (
            b"".join(pieces[token] for token in tokens),
            math.prod(table[a][b] for a, b in itertools.pairwise((0, *tokens))),
        )
        for tokens in itertools.product(range(10), repeat=4)
    }

    def chance(*starts):
        return sum(value for text, value in texts.values() if text.startswith(starts))

    expected = [chance(b'"' + word + b'"', b'"' + word + b"<") / chance(b'"') for word in (b"ba", b"ab")]
    answer = search.why_not("ba", instead_of="ab")
    assert answer.probabilities == pytest.approx(expected, rel=2e-3)
    assert (answer.text[:3], answer.verdict != "banned") == ('"ba', True)
    with pytest.raises(ValueError, match="no output has that text"):
        search.why_not("ba", instead_of="bbb")


def test_verify_tells_a_near_tie_from_a_difference():
    for gap, is_near_tie in ((6e-6, True), (0.1, False)):
        logits = torch.tensor([1.0, 0.0, gap, -3.0])
        search = beamviz.Search(lambda ids, x=logits: x.expand(len(ids), -1), [0], num_beams=3, max_new_tokens=1).run()
        logits[1:3] = logits[1:3].flip(0)
        check = search.verify()
        assert (check.equal, check.near_tie, "near tie" in check.message) == (False, is_near_tie, is_near_tie)


def test_a_random_catalogue_has_a_choice_at_every_rank():
    items, model = random_items(3, 25), tiny.model("llama")
    search = beamviz.Search(model, [4, 5], choices=items, strategy="exact", num_return_sequences=len(items))
    order = [list(text[:-1]) for text, _ in ranked(model, [4, 5], [[*item, EOS] for item in items], 1.0)]
    assert [search.why_not(item).result_rank for item in order] == list(range(1, len(items) + 1))


def test_greedy_search_under_a_constraint_is_judged_by_the_scores_of_beams():
    """The model gives "a ." 0.6 * 0.1, and "a b c ." 0.6 * 0.3 * 0.01 * 0.01. The constraint forces the last two."""
    rows = [[0.3, 0.3, 0.3, 0.1], [0.5, 0.48, 0.01, 0.01], [0.5, 0.48, 0.01, 0.01], [0.6, 0.2, 0.1, 0.1]]
    table = torch.tensor(rows).log()
    settings = {"choices": ["a", "a b c"], "eos_token_id": 3, "length_penalty": 0.0}

    def model(ids):
        return table[ids[:, -1]]

    greedy = beamviz.Search(model, ".", list("abc."), num_beams=1, **settings).run()
    answer = greedy.why_not("a")
    assert (greedy.results[0].tokens, answer.verdict) == ((0, 1, 2, 3), "search_error")
    assert (answer.score, answer.best_score) == pytest.approx((math.log(0.06), math.log(0.18e-4)))
    audit = beamviz.audit(model, [(".", "a")], tokenizer=list("abc."), num_beams=[1, 2], progress=False, **settings)
    widths = audit.summary["widths"].values()
    assert [each["lost_better_outputs"] for each in widths] == [1, 0]
    assert [each["mean_score"] for each in widths] == pytest.approx([math.log(0.18e-4), math.log(0.06)])


def test_a_width_below_k_may_lose_a_reference_that_scores_below_its_last_result(shop):
    model, items, rows = shop
    prompt = rows[0][0]
    *_, missed = (
        item for item in by_generate(model, items, prompt, 8, 4) if item not in by_generate(model, items, prompt, 2, 2)
    )
    settings = {"num_beams": [2, 8], "num_return_sequences": 4, "progress": False} | RANKING
    summary = beamviz.audit(model, [(prompt, missed)], choices=items, **settings).summary
    assert summary["widths"][2]["verdicts"]["model_error"] == 1
    ranking = summary["ranking"]
    assert [(each["hit"], each["lost"]) for each in ranking["widths"].values()] == [(0, 1), (1, 0)]
    assert ranking["smallest_width"] == 8


@pytest.mark.parametrize(
    ("items", "verdict"),
    [(["one two"], "banned"), (["one two", "one\n"], "search_error"), (["one \n"], "found")],
)
def test_an_item_that_only_begins_with_the_reference_is_no_hit(items, verdict):
    tokenizer = chat.tokenizer_for("qwen2.5")
    logits = torch.zeros(len(tokenizer))
    logits[tokenizer.encode("one two")[len(tokenizer.encode("one"))]] = 3.0

    def model(ids):
        return logits.expand(len(ids), -1)

    settings = {"choices": items, "num_beams": 1, "length_penalty": 0.0, "eos_token_id": tokenizer.eos_token_id}
    audit = beamviz.audit(model, [("say", "one")], tokenizer=tokenizer, progress=False, **settings)
    assert audit.to_dataframe()["verdict"].tolist() == [verdict]


@pytest.mark.parametrize("is_own", [False, True])
def test_a_limit_that_cuts_the_choices_off_is_the_cause(shop, is_own):
    model, items, rows = shop
    prompt = rows[0][0]
    constraint = {"logits_processor": [beamviz.Choices(items, eos_token_id=EOS)]}
    constraint = {"prefix_allowed_tokens_fn": trie(items, len(prompt))} if is_own else constraint
    runs, _ = captured(model, [prompt], num_beams=3, num_return_sequences=3, max_new_tokens=2, **constraint)
    assert causes(runs[0].diagnose(choices=items)) == [("cut_off", "max_new_tokens")]
    assert list(runs.report(choices=items, progress=False).causes) == ["cut_off"]


def test_a_wrong_constraint_fails_its_row_even_where_the_results_are_the_same(shop):
    model, items, rows = shop
    prompt = rows[0][0]
    worst = list(ranked(model, prompt, items)[-1][0])
    lacking = trie([item for item in items if item != worst], 15)
    runs, received = captured(model, [prompt], prefix_allowed_tokens_fn=lacking, num_beams=3, num_return_sequences=3)
    assert received == by_generate(model, items, prompt, 3, 3)
    assert runs.report(choices=items, progress=False).causes == {"constraint": [0]}


def test_choices_that_the_constraint_spells_otherwise_leave_the_row_not_checked():
    tokenizer = chat.tokenizer_for("qwen2.5")
    config = tf.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, bos_token_id=None)
    config.eos_token_id = tokenizer.eos_token_id
    spaced = beamviz.Choices([" ab", " cd"], tokenizer)

    def allowed(_, ids):
        return spaced.tree.after(ids[1:].tolist())[0] or [tokenizer.eos_token_id]

    with beamviz.capture(tokenizer) as runs:
        tf.GPT2LMHeadModel(config).eval().generate(torch.tensor([[5]]), prefix_allowed_tokens_fn=allowed, max_length=6)
    assert runs.report(choices=[" ab", " cd"], progress=False).counts["passed"] == 1
    report = runs.report(choices=["ab", "cd"], progress=False)
    assert (report.ok, report.counts["not checked"]) == (False, 1)
    assert "with any leading space" in report
