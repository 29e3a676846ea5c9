import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from moot.answers import algebra, same_answer


def test_a_tower_of_powers_costs_one_helper_and_no_more():
    tower = "9^{9^{9^{9}}}"
    assert not same_answer(tower, "3")
    assert same_answer(r"\sqrt{18}", r"3\sqrt{2}")
    survivor = algebra._helper._process.pid
    assert not same_answer(tower, "4")
    assert same_answer(tower, tower)
    assert algebra._helper._process.pid == survivor


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as threads:
        verdicts = threads.map(lambda n: same_answer(rf"\sqrt{{{n * n}}}", str(n - n % 2)), range(2, 22))
    assert list(verdicts) == [True, False] * 10


def test_text_is_never_executed(tmp_path):
    mark = tmp_path / "mark"
    code = f"open({str(mark)!r},'w')"
    for formula in (code, rf"\text{{{code}}}", rf"\variable{{{code}}}", f"f({code})"):
        assert not algebra.equivalent(formula, "1")  # Past the rules that keep words from the helper.
    assert not mark.exists()


def test_a_script_without_a_main_guard_runs_once_and_leaves_no_process(tmp_path):
    (tmp_path / "sympy.py").write_text("raise SystemExit('the working folder is on the helper path')")
    script = tmp_path / "scripts" / "script.py"
    script.parent.mkdir()
    script.write_text(
        "import sys\n"
        "from moot.answers import algebra, same_answer\n"
        "print(same_answer('2^3', '8'), 'sympy' in sys.modules, algebra._helper._process.pid)\n"
    )
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    verdict, imported_sympy, pid = done.stdout.split()
    assert (verdict, imported_sympy, done.stderr) == ("True", "False", "")
    assert not psutil.pid_exists(int(pid))
