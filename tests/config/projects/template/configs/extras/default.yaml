print_config: yes
title: ${hydra:job.name} of ${hydra:runtime.choices.model} in ${now:%Y}
started: ${now:%H-%M-%S-%f}
