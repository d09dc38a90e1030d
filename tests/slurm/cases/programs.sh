cat > programs <<'END'
# The offset counts in the order of the list.
0 echo a%t 'x %t' "y z" \%o

2-3,1 echo o%o \
t%t
* echo rest %o
END
srun -n6 --label --multi-prog programs extra | sort
srun -n2 --multi-prog programs || echo too few tasks
printf '0 echo one\n1 echo two\n' > pair
srun --multi-prog pair | sort
srun -n3 --multi-prog pair || echo too many tasks
echo '1 echo again' >> pair
srun -n2 --multi-prog pair || echo a rank twice
