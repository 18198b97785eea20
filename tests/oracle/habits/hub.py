"""Real models, adapters and data sets of transformers, peft and datasets. Only the bench's process imports them."""

import torch
from torch.nn import functional as F

from oracle.habits.data import ForTraining, Streamed, stream_habit
from oracle.habits.layers import CallsTrain
from oracle.habits.loops import DIVIDED_LATER
from oracle.programs import CLASSES, points
from oracle.table import habit, raw_habit

WORDS = 12
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PEFT = ("peft",)


def tokens(x):
    return (x * 2 + WORDS / 2).long().clamp(1, WORDS - 1)


def bert(**options):
    import transformers

    config = transformers.BertConfig(**SMALL, max_position_embeddings=16, num_labels=CLASSES, initializer_range=0.3)
    config.update(options)
    return transformers.BertForSequenceClassification(config)


def llama():
    import transformers

    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True, attention_dropout=0.1, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config)


class Classifier:
    def through(self, net, x):
        return net(input_ids=tokens(x)).logits


class LanguageModel:
    """The last token's first logits are the classes'."""

    def through(self, net, x):
        return net(input_ids=tokens(x), use_cache=False).logits[:, -1, :CLASSES]


@habit("net", imports=PEFT)
class Bert(Classifier):
    def network(self):
        return bert()


@habit("net", imports=PEFT)
class Gpt2WithTiedEmbeddings(LanguageModel):
    def network(self):
        import transformers

        sizes = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


@habit("net", imports=PEFT)
class LlamaWithCheckpointing(LanguageModel):
    def network(self):
        net = llama()
        net.gradient_checkpointing_enable({"use_reentrant": False})
        return net


@habit("net", imports=PEFT)
class ResizedEmbeddings(LanguageModel):
    def network(self):
        net = llama()
        net.resize_token_embeddings(WORDS + 4, mean_resizing=False)
        return net


@habit("net", imports=PEFT)
class T5WithSharedEmbeddings:
    def network(self):
        import transformers

        sizes = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))

    def through(self, net, x):
        return net(input_ids=tokens(x), decoder_input_ids=tokens(x[:, :1])).logits[:, 0, :CLASSES]


@habit("net", imports=PEFT)
class LevitWithCachedBiases(CallsTrain):
    """Its attention caches biases in eval mode, and only `train()` clears them."""

    def network(self):
        from transformers.models.levit.modeling_levit import LevitAttention

        attention = LevitAttention(4, key_dim=2, num_attention_heads=2, attention_ratio=1, resolution=2)
        torch.nn.init.ones_(attention.projection.batch_norm.weight)
        parts = [torch.nn.Linear(6, 16), torch.nn.Unflatten(1, (4, 4)), attention, torch.nn.Flatten()]
        return torch.nn.Sequential(*parts, torch.nn.Linear(16, CLASSES))


@habit("net", imports=PEFT, needs={"precision": "fp32"})
class Wav2vec2WithLayerDrop:
    """It has a weight-normed convolution, and masks its input with NumPy's generator."""

    def network(self):
        import transformers

        front = {"conv_dim": (4,), "conv_stride": (1,), "conv_kernel": (2,), "classifier_proj_size": 4}
        places = {"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2}
        masks = {"layerdrop": 0.3, "mask_time_prob": 0.3, "mask_time_length": 1, "num_labels": CLASSES}
        config = transformers.Wav2Vec2Config(**SMALL, **front, **places, **masks, initializer_range=0.3)
        return transformers.Wav2Vec2ForSequenceClassification(config)

    def through(self, net, x):
        return net(x).logits


@raw_habit("net loss objective metric step", imports=PEFT)
class ModelOutputAsTheLoss(Classifier):
    def network(self):
        return bert()

    def loss(self, batch):
        x, y = self.unpack(batch)
        return self.net(input_ids=tokens(x), labels=y)


@raw_habit(
    "net loss objective metric step optimizer", imports=PEFT, rounding=DIVIDED_LATER, needs={"precision": "fp32"}
)
class CausalLossOverTokens(LanguageModel):
    def network(self):
        return llama()

    def loss(self, batch):
        x, _ = self.unpack(batch)
        labels = tokens(x).masked_fill((x > 0) & (torch.arange(6, device=x.device) > 1), -100)
        logits = self.net(input_ids=tokens(x)).logits[:, :-1]
        return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="sum"), (labels[:, 1:] >= 0).sum()


class Adapted(Classifier):
    def network(self):
        import peft

        return peft.get_peft_model(bert(), self.adapter(peft))


LORA = {"r": 2, "target_modules": ["query", "value"], "task_type": "SEQ_CLS"}


@habit("net", imports=PEFT, any_device=True)
class Lora(Adapted):
    def adapter(self, peft):
        return peft.LoraConfig(**LORA, lora_dropout=0.2)


@habit("net", imports=PEFT)
class DoraWithItsCache(CallsTrain, Adapted):
    def adapter(self, peft):
        return peft.LoraConfig(**LORA, use_dora=True)

    def through(self, net, x):
        from peft.helpers import DoraCaching

        with DoraCaching():
            return super().through(net, x)


@habit("net", imports=PEFT)
class Ia3(Adapted):
    def adapter(self, peft):
        return peft.IA3Config(task_type="SEQ_CLS")


@habit("net", imports=PEFT)
class VeraWithUnsavedProjections(Adapted):
    def adapter(self, peft):
        return peft.VeraConfig(**LORA, save_projection=False)


@habit("net", imports=PEFT)
class PromptTuning(Adapted):
    def adapter(self, peft):
        return peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2, encoder_hidden_size=4)


@habit("net average objective", imports=PEFT)
class ReferenceWithTheAdapterOff(Lora):
    """As DPO has it. Turning the adapter off and on also sets `requires_grad`."""

    def objective(self, x, y):
        with torch.no_grad(), self.net.disable_adapter():
            reference = self.predict(x)
        return super().objective(x, y) + F.mse_loss(self.predict(x), reference)


@habit("net average extra optimizer step", imports=PEFT, needs={"workers": 1})  # stock DDP would not see the second
class AdaptersTakeTurns(Lora):
    def network(self):
        import peft

        net = super().network()
        net.add_adapter("other", self.adapter(peft))
        return net

    def trained(self):
        return [each for name, each in self.net.named_parameters() if "lora_" in name or "modules_to_save" in name]

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        if epoch:
            self.net.set_adapter("other" if epoch % 2 else "default")


@habit("net average extra", imports=PEFT, needs={"precision": "fp32"})
class LoraMergedAndRestarted(Lora):
    """ReLoRA: the frozen weights change too."""

    def before_epoch(self, epoch):
        super().before_epoch(epoch)
        for layer in self.net.modules() if epoch else ():
            if hasattr(layer, "lora_A"):
                layer.base_layer.weight.data += layer.get_delta_weight("default")
                layer.reset_lora_parameters("default", True)


@habit("schedule length", imports=PEFT)
class WarmUpOfTransformers:
    interval = "step"

    def schedule(self, opt):
        import transformers

        return transformers.get_cosine_schedule_with_warmup(opt, 3, self.total_steps())


@habit("optimizer schedule", imports=PEFT)
class AdafactorOfTransformers:
    def optimizer(self):
        import transformers

        return transformers.Adafactor(self.trained(), lr=0.02, relative_step=False, beta1=0.9)


def table_of(split):
    import datasets

    x, y = points(split)
    return datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})


class Columns:
    def unpack(self, batch):
        return (batch["x"], batch["y"]) if isinstance(batch, dict) else batch


@habit("dataset collate", imports=("datasets",))
class ArrowTable(Columns):
    def dataset(self, split):
        return table_of(split).with_format("torch")


@stream_habit("collate", imports=("datasets",))
class ArrowStream(Columns, Streamed, ForTraining):
    def training_set(self):
        return table_of("train").to_iterable_dataset(num_shards=2).with_format("torch")
