package hvf

// withVectorAddress is set by the assembly.
var withVectorAddress uintptr
