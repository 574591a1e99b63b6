from bench.op_cases import both_directions, both_machines, every_side, every_size, time_op


@both_machines
@every_side
@both_directions
@every_size
def test_score_queries(timer, episodes, backward, side):
    time_op(timer, "score_queries", episodes, side, backward)
