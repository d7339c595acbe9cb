"""Tiny versions of the models and data that the manual's examples take for granted."""

from PIL import Image

from tests.recipes.chat_model import write_chat_model
from tests.recipes.encoder import write_encoder

# What a reader is assumed to have already.
USERS_OWN = """
import lightning, torch

class Own(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def training_step(self, batch):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_epoch_end(self):
        self.trainer.should_stop = True

model, batch = Own(), torch.ones(2, 4)
loader, optimizer = torch.utils.data.DataLoader(torch.ones(32, 4), 2), model.configure_optimizers()
"""


def _fashion_mnist(folder):
    from tests.recipes.test_images import write_idx

    folder.mkdir()
    write_idx(folder, bytes, "")


def _images(folder):
    for number in range(80):
        (place := folder / "train" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), number).save(place / f"{number}.png")


def _timm_model(folder):
    import timm

    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)


def _corpus(file):
    file.write_text("The tide is high. " * 1000)
    (tokenizer := file.parent / "distilbert/distilgpt2").mkdir(parents=True)
    write_chat_model(tokenizer)


# By path. A folder with the name of a model on the hub is loaded in that model's place.
_WRITERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": write_chat_model,
    "sentence-transformers/all-MiniLM-L6-v2": write_encoder,
    "timm/resnet18.a1_in1k": _timm_model,
    "fashion-mnist": _fashion_mnist,
    "imagenet": _images,
    "corpus.txt": _corpus,
}


def write(folder, text):
    """Make those that `text` names."""
    for name, writer in _WRITERS.items():
        if name in text:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            writer(folder / name)
