from kvgrove.engine.sessions.returns import ReturnTimes

READ, BUILD, DONE = (False, "stop", "read"), (False, "stop", "build"), (False, "stop", "")


def taught():
    returns = ReturnTimes()
    for _ in range(40):
        for kind, seconds in [(READ, 0.9), (BUILD, 200), (DONE, None)]:
            returns.add_reply(kind)
            if seconds:
                returns.add_return(kind, seconds)
    return returns


def test_a_session_is_kept_for_its_tools_usual_time_if_that_is_worth_it():
    returns = taught()
    assert 0.9 < returns.after(READ).keep_seconds(30) < 5
    assert returns.after(BUILD).keep_seconds(30) == returns.after(DONE).keep_seconds(1000) == 0
    assert returns.after(BUILD).keep_seconds(1000) > 200
    assert 140 < returns.after(BUILD).quantile_seconds(1 / 2) < 200


def test_a_new_tool_is_judged_by_its_stop_reason():
    returns = taught()
    returns.add_reply(new := (False, "stop", "new"))
    assert returns.after(new) is returns.after((False, "stop"))


def test_many_tools_push_out_the_rare_ones_alone():
    returns = taught()
    for number in range(500):
        returns.add_reply((False, "stop", str(number)))
        returns.add_reply(READ)
    assert returns.after(BUILD) is returns.after((False, "stop")) is not returns.after(READ)
