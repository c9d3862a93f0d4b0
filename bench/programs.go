package main

import (
	"errors"
	"strings"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

// Real programs, on the dev image.
const (
	casePytest = "branch/pytest"
	caseNode   = "branch/node"
	caseRedis  = "branch/redis-256MiB"

	programSamples = 3 // each takes many seconds in the lab
)

var suites = map[string]string{
	"test_orders.py": `import json
import sqlite3

import pytest


@pytest.fixture
def orders():
    db = sqlite3.connect(":memory:")
    db.execute("create table orders (id integer, body text)")
    db.executemany("insert into orders values (?, ?)", [(n, json.dumps({"total": 3 * n})) for n in range(50)])
    return db


@pytest.mark.parametrize("n", range(20))
def test_total(orders, n):
    (body,) = orders.execute("select body from orders where id = ?", (n,)).fetchone()
    assert json.loads(body)["total"] == 3 * n
`,
	"orders.test.js": `const { test } = require("node:test");
const assert = require("node:assert");

for (let n = 0; n < 20; n++) {
  test("total " + n, () => {
    const orders = Array.from({ length: 200 }, (_, id) => JSON.stringify({ id, total: 3 * id }));
    assert.deepStrictEqual(JSON.parse(orders[n]), { id: n, total: 3 * n });
  });
}
`,
}

const (
	startRedis = `cd /; redis-server --daemonize yes --save '' --enable-debug-command yes
		until redis-cli ping; do sleep 0.1; done; redis-cli debug populate 65536 key 4000`
	// A script keeps the network out of it. Its writes are spread over all of the data, as a cache's are.
	writeRedis = `redis-cli -e eval "local from = redis.call('incrby', 'next', 10000)
		for n = from, from + 9999 do redis.call('setrange', 'key:' .. n * 7919 % 65536, 0, n) end" 0`
)

func (l *linuxRun) programs(s *sandbox.Sandbox) (err error) {
	for name, text := range suites {
		err = errors.Join(err, s.WriteFile(l.ctx, name, strings.NewReader(text), 0))
	}
	err = errors.Join(err,
		l.branchTax(casePytest, s, programSamples, l.timed("exec pytest -q")),
		l.branchTax(caseNode, s, programSamples, l.timed("exec node orders.test.js")))
	if err != nil || !l.matchesAny(suiteLinux, caseRedis) {
		return err
	}
	if _, err := l.exec(s, "sh", "-ec", startRedis); err != nil {
		return err
	}
	return l.branchTax(caseRedis, s, programSamples, l.timed(writeRedis))
}
