name: elastic_net
_target_: logitlab.strategies.elastic_net.Strategy
penalty: auto  # glmnet's lambda
l1_ratio: 0.5  # glmnet's alpha: 1 is the lasso, 0 is ridge
path_length: 100
