name: separable
n: 100
p: 2
prevalence: 0.5
margin: 0.05  # how far each class is pushed from the boundary
