from warpsmith.export.runtime import take_over


def register():
    take_over("TinyForCausalLM", f"{__name__}.model:Tiny", deployment_class)


def deployment_class():
    from tiny_model.deployment import Deployment

    return Deployment
