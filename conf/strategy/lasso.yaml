defaults: [elastic_net, _self_]
label: lasso
l1_ratio: 1.0
