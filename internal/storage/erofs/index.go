package erofs

import (
	"hash/maphash"
	"iter"
)

// Node is one name in a Tree. Nodes are numbered in the order in which they were made.
type Node uint32

// Root is the top directory. It is nobody's child, so it also ends every list.
const Root Node = 0

type node struct {
	record   int64 // where the inode is in the spool
	parent   Node
	file     Node // the node that has the record: itself, except for a hard link
	child    Node
	sibling  Node
	chain    Node // next in the hash bucket
	name     uint32
	nid      uint32 // set by plan, on the file's node
	links    uint32 // likewise
	nameSize uint8
	kind     Kind
	removed  bool
}

const (
	nodeChunk = 1 << 10
	nameChunk = 64 << 10
)

// index holds the names. Maps and strings would take four times the memory, and slices that double
// would need their peak twice over, so it is a chained hash table in fixed chunks.
type index struct {
	nodes     []*[nodeChunk]node
	count     int
	names     [][]byte
	nameBytes int
	buckets   []Node
	seed      maphash.Seed
}

func newIndex() index {
	x := index{nodes: []*[nodeChunk]node{{}}, count: 1, buckets: make([]Node, 64), seed: maphash.MakeSeed()}
	x.names = [][]byte{make([]byte, 0, nameChunk)}
	x.at(Root).kind = Directory
	return x
}

func (x *index) at(n Node) *node { return &x.nodes[n/nodeChunk][n%nodeChunk] }

func (x *index) nameOf(n Node) []byte {
	e := x.at(n)
	return x.names[e.name/nameChunk][e.name%nameChunk:][:e.nameSize]
}

func (x *index) bucket(dir Node, nameHash uint64) *Node {
	return &x.buckets[(nameHash^maphash.Comparable(x.seed, dir))%uint64(len(x.buckets))]
}

func (x *index) bucketOf(n Node) *Node {
	return x.bucket(x.at(n).parent, maphash.Bytes(x.seed, x.nameOf(n)))
}

// Kind returns what kind of file n is.
func (x *index) Kind(n Node) Kind { return x.at(n).kind }

// Lookup finds a name in a directory.
func (x *index) Lookup(dir Node, name string) (Node, bool) {
	for n := *x.bucket(dir, maphash.String(x.seed, name)); n != Root; n = x.at(n).chain {
		if x.at(n).parent == dir && string(x.nameOf(n)) == name {
			return n, true
		}
	}
	return 0, false
}

// Children yields what is in a directory, in no set order. The loop may remove them.
func (x *index) Children(dir Node) iter.Seq[Node] {
	return func(yield func(Node) bool) {
		for n := x.at(dir).child; n != Root; n = x.at(n).sibling {
			if !x.at(n).removed && !yield(n) {
				return
			}
		}
	}
}

// Remove takes away a name and all below it. Other hard links to those files stay.
func (x *index) Remove(n Node) {
	for link := x.bucketOf(n); *link != Root; link = &x.at(*link).chain {
		if *link == n {
			*link, x.at(n).removed = x.at(n).chain, true
			return
		}
	}
}

func (x *index) insert(dir Node, name string, kind Kind) Node {
	if x.count%nodeChunk == 0 {
		x.nodes = append(x.nodes, new([nodeChunk]node))
	}
	if x.count == len(x.buckets) {
		x.buckets = make([]Node, 2*x.count)
		for n := Root + 1; int(n) < x.count; n++ {
			if !x.at(n).removed {
				x.hash(n)
			}
		}
	}
	n := Node(x.count)
	x.count++
	*x.at(n) = node{parent: dir, file: n, name: x.storeName(name), nameSize: uint8(len(name)), kind: kind}
	x.at(n).sibling, x.at(dir).child = x.at(dir).child, n
	x.hash(n)
	return n
}

func (x *index) hash(n Node) {
	bucket := x.bucketOf(n)
	x.at(n).chain, *bucket = *bucket, n
}

func (x *index) storeName(name string) uint32 {
	if len(x.names[len(x.names)-1])+len(name) > nameChunk {
		x.names = append(x.names, make([]byte, 0, nameChunk))
	}
	last := len(x.names) - 1
	offset := last*nameChunk + len(x.names[last])
	x.names[last] = append(x.names[last], name...)
	x.nameBytes += len(name)
	return uint32(offset)
}
