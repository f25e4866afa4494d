defaults: [map, _self_]
label: map_tuned
prior: {sd: auto}
