data: {name: balanced, n: 60, p: 3}
factors: {signal: [2]}
strategies: [map]
intervals: false
test_rows: 200
