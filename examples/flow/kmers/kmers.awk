# Prints each k-mer of the lines that it reads, and how often it occurs.
{ for (i = 1; i + k - 1 <= length($0); i++) count[substr($0, i, k)]++ }
END { for (kmer in count) print kmer "\t" count[kmer] | "sort" }
