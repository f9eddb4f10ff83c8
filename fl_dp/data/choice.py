"""From a config to the `Data` of a run."""

from dataclasses import replace

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.examples import Data
from fl_dp.data.images.public import load_public
from fl_dp.data.keys import refuse_column_task, unread_keys, without


def load_data(config: DataConfig, task: str = "auto", *, pictures: bool = False) -> Data:
    """The data that `config` names. Its tensors may be shared: do not change them in place.

    With `pictures`, it is images, which are left for a pretrained model's own preprocessing.
    """
    if not pictures:
        return _loaded(config, task, pictures)
    from fl_dp.data.raw import as_pictures

    data = _loaded(replace(config, normalize=False), task, pictures)
    return as_pictures(data, config.path or config.name)


def _loaded(config: DataConfig, task: str, pictures: bool) -> Data:
    if config.name == "file":
        from fl_dp.data.loading import load_file

        return load_file(config, task, pictures=pictures)
    if config.is_users:
        from fl_dp.data.loading import load_hub_set

        return load_hub_set(config, task, pictures=pictures)
    unread = unread_keys(config, (), f"data={config.name}")
    refuse_column_task(task, f"data={config.name}")
    return load_public(without(config, unread))
