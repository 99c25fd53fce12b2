"""Fine-tune from a YAML file with LightningCLI. Any setting can be overridden, and --print_config shows them all.

python recipes/lightning_cli.py --config recipes/configs/squad.yaml --model.model NAME --data.train.source FILE
"""

import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from nemo_sft import SFTDataModule, SFTModule


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--output", default="outputs/lightning_cli", help="for the model, logs and checkpoints")
        parser.add_argument("--resume", type=str | None, help="a checkpoint to continue from")
        parser.link_arguments("model.model", "data.tokenizer")
        parser.link_arguments("output", "trainer.default_root_dir")


def main() -> None:
    bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    defaults = {"precision": "bf16-mixed" if bf16 else "32-true", "num_sanity_val_steps": 0}
    cli = CLI(SFTModule, SFTDataModule, trainer_defaults=defaults, auto_configure_optimizers=False, run=False)
    trainer, module, data, output = cli.trainer, cli.model, cli.datamodule, cli.config.output

    def held_out_loss() -> float | None:
        validates = any(cli.config.data.get(name) is not None for name in ("val", "val_size"))
        results = trainer.validate(module, datamodule=data, verbose=False) if validates else []
        return results[0]["val_loss"] if results else None

    before = held_out_loss()
    trainer.fit(module, datamodule=data, ckpt_path=cli.config.resume)
    after = held_out_loss()

    # With its adapters merged in, the model loads without PEFT.
    module.save_pretrained(output, merge=True)
    if trainer.is_global_zero:
        losses = "" if before is None else f"Held-out loss: {before:.4f} before, {after:.4f} after. "
        print(f"{losses}Saved to {output}")


if __name__ == "__main__":
    main()
