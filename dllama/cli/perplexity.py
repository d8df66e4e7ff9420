import argparse
from contextlib import closing

from dllama.cli import flags, report
from dllama.engine.measure import perplexity
from dllama.engine.setup import open_model

HELP = "score how well the model predicts a text"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--file", "--prompt-file", dest="prompt_file", help="UTF-8 text; - is standard input")
    add("--prompt", metavar="TEXT")
    add("--skip", type=flags.count, default=0, metavar="N", help="unscored tokens in each context")
    add("--limit", type=flags.count, metavar="N", help="read only the text's first N tokens")
    flags.add_model_flags(parser)
    flags.add_run_flags(parser)


def run(args: argparse.Namespace) -> None:
    options, text = flags.run_options(args), flags.read_prompt(args)
    checkpoint = open_model(args.model, options)
    tokens = checkpoint.tokenizer.encode(text, special=False)[: args.limit]
    with closing(flags.start_engine(checkpoint, options)) as engine:
        result = perplexity(engine, tokens, args.skip)
    if args.json:
        report.print_json(result)
    else:
        print(
            f"loss {result.loss:.4f}, perplexity {result.perplexity:.4f} over {result.tokens} "
            f"tokens, {result.ms_per_token:.2f} ms per token"
        )
