"""Every model of the zoo, by `library/name`."""

from tests.zoo import of_diffusers, of_peft, of_timm, of_transformers

MODELS = {
    f"{library}/{name}": specimen
    for library, module in (
        ("transformers", of_transformers),
        ("timm", of_timm),
        ("peft", of_peft),
        ("diffusers", of_diffusers),
    )
    for name, specimen in module.MODELS.items()
}
